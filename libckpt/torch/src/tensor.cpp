#include <ATen/ATen.h>

#include "adapter.hpp"

namespace ckpt {
namespace internal {
namespace {

constexpr const char* sparse_tag = "torch.sparse_coo";
constexpr const char* quantized_tag = "torch.quantized";

struct DTypeTable {
  std::unordered_map<at::ScalarType, DType> from_torch;
  std::unordered_map<DType, at::ScalarType> to_torch;
};

// Types are matched by name, so that this compiles with LibTorch versions that have more or fewer of them.
const DTypeTable& dtype_table() {
  static const DTypeTable table = [] {
    DTypeTable pairs;
    for (int number = 0; number < static_cast<int>(at::ScalarType::Undefined); ++number) {
      const auto type = static_cast<at::ScalarType>(number);
      if (const auto dtype = dtype_named(c10::getDtypeNames(type).first)) {
        pairs.from_torch[type] = *dtype;
        pairs.to_torch[*dtype] = type;
      }
    }
    return pairs;
  }();
  return table;
}

at::ScalarType torch_type(DType dtype) {
  const auto found = dtype_table().to_torch.find(dtype);
  if (found != dtype_table().to_torch.end()) return found->second;
  throw Error(ErrorCode::unsupported, c10::str("this LibTorch has no dtype ", name_of(dtype)));
}

DType our_type(at::ScalarType type) {
  const auto found = dtype_table().from_torch.find(type);
  if (found != dtype_table().from_torch.end()) return found->second;
  throw Error(ErrorCode::unsupported, c10::str("the dtype ", type, " can't be stored"));
}

Tuple shape_value(at::IntArrayRef sizes) { return {List(sizes.begin(), sizes.end())}; }

// Returns whether the tensor's memory holds its values directly, so that a TensorView can describe it.
bool is_plain(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_conj() && !tensor.is_neg();
}

Value capture_sparse(const at::Tensor& tensor) {
  return Tagged(sparse_tag, Map{{"shape", shape_value(tensor.sizes())},
                                {"dtype", std::string(name_of(our_type(tensor.scalar_type())))},
                                {"indices", view_of(tensor._indices())},
                                {"values", view_of(tensor._values())},
                                {"coalesced", tensor.is_coalesced()}});
}

// Some quantized types pack several elements into a byte, so every quantized tensor is stored as raw bytes.
TensorView quantized_bytes(const at::Tensor& packed) {
  return {.data = packed.data_ptr(),
          .dtype = DType::uint8,
          .shape = {static_cast<std::int64_t>(packed.storage().nbytes())},
          .device = device_for(packed.device()),
          .owner = std::make_shared<at::Tensor>(packed)};
}

Value capture_quantized(const at::Tensor& tensor) {
  const bool owns_storage =
      tensor.is_contiguous() && tensor.storage_offset() == 0 && tensor.storage().nbytes() <= tensor.nbytes();
  Map parts{{"shape", shape_value(tensor.sizes())},
            {"dtype", std::string(name_of(our_type(tensor.scalar_type())))},
            {"bytes", quantized_bytes(owns_storage ? tensor : tensor.clone(at::MemoryFormat::Contiguous))}};
  if (tensor.qscheme() == at::kPerTensorAffine) {
    parts.set("scale", tensor.q_scale());
    parts.set("zero_point", tensor.q_zero_point());
  } else {
    parts.set("scale", view_of(tensor.q_per_channel_scales()));
    parts.set("zero_point", view_of(tensor.q_per_channel_zero_points()));
    parts.set("axis", tensor.q_per_channel_axis());
  }
  return Tagged(quantized_tag, std::move(parts));
}

at::Tensor read_now(const Value& saved, at::Device device, Loader& loader) {
  at::Tensor tensor = new_tensor(saved, device, loader);
  loader.wait();
  return tensor;
}

at::Tensor new_tagged(const Value& saved, at::Device device, Loader& loader) {
  const auto& tagged = saved.as<Tagged>();
  const Map& parts = tagged.value().as<Map>();
  const Shape shape = saved_shape(saved);
  const auto part = [&](const char* name) { return read_now(parts.at(name), device, loader); };
  if (tagged.tag() == sparse_tag) {
    const at::Tensor indices = part("indices");
    const at::Tensor values = part("values");
    const bool coalesced = parts.at("coalesced").as<bool>();
    at::_validate_sparse_coo_tensor_args(indices, values, shape, coalesced);
    return at::_sparse_coo_tensor_unsafe(indices, values, shape, values.options().layout(at::kSparse),
                                         coalesced);
  }
  const auto dtype = dtype_named(parts.at("dtype").as<std::string>());
  if (tagged.tag() != quantized_tag || !dtype)
    throw Error(ErrorCode::mismatch, describe(saved) + " is not a tensor");
  const auto options = at::dtype(torch_type(*dtype)).device(device);
  at::Tensor tensor =
      parts.find("axis")
          ? at::_empty_per_channel_affine_quantized(shape, part("scale"), part("zero_point"),
                                                    parts.at("axis").as<std::int64_t>(), options)
          : at::_empty_affine_quantized(shape, options, parts.at("scale").as<double>(),
                                        parts.at("zero_point").as<std::int64_t>());
  loader.read_into(parts.at("bytes").as<SavedTensor>(), quantized_bytes(tensor));
  return tensor;
}

class TensorState final : public TorchState {
 public:
  explicit TensorState(at::Tensor& tensor) : tensor_(tensor) {}

  Value capture() override { return capture_tensor(tensor_); }
  bool holds_weights() const override { return tensor_.defined() && tensor_.requires_grad(); }

  void check(const Value& saved, Check& check) override {
    if (restore_replaces_tensor()) {
      if (!saved.is_none()) saved_shape(saved);
    } else {
      check_tensor("", saved, tensor_, check);
    }
  }

  void restore(const Value& saved, Loader& loader) override {
    if (restore_replaces_tensor()) {
      created_ = tensor_ = new_tensor(saved, at::kCPU, loader);
    } else {
      restore_tensor(saved, tensor_, loader);
    }
  }

  std::function<void()> mark() override {
    return [this] {
      if (holds_weights()) tensor_.mutable_grad().reset();
    };
  }

 private:
  // A restore replaces an undefined tensor. It also replaces one that an earlier restore created, because a
  // fallback to an older checkpoint may find another shape, or no tensor.
  bool restore_replaces_tensor() const { return !tensor_.defined() || tensor_.is_same(created_); }

  at::Tensor& tensor_;
  at::Tensor created_;
};

}  // namespace

Shape saved_shape(const Value& saved) {
  const auto* tagged = saved.get_if<Tagged>();
  if (!tagged) return saved.as<SavedTensor>().shape;
  Shape shape;
  for (const Value& length : tagged->value().as<Map>().at("shape").as<Tuple>().items)
    shape.push_back(length.as<std::int64_t>());
  return shape;
}

double scalar_of(const TensorView& view) {
  return at::from_blob(view.data, {}, at::dtype(torch_type(view.dtype))).item<double>();
}

Value capture_tensor(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const at::NoGradGuard no_grad;
  if (tensor.is_sparse()) return capture_sparse(tensor);
  if (tensor.is_quantized()) return capture_quantized(tensor);
  return view_of(tensor.is_conj() || tensor.is_neg() ? tensor.resolve_conj().resolve_neg() : tensor);
}

Value capture_steady(const at::Tensor& tensor) {
  if (!tensor.defined() || !is_plain(tensor) || tensor.dim() == 0) return capture_tensor(tensor);
  TensorView view = view_of(tensor);
  view.steady = true;
  return view;
}

std::function<std::optional<std::string>()> watch_versions(NamedTensors tensors) {
  std::erase_if(tensors, [](const auto& it) {
    return !it.second.defined() || it.second.dim() == 0 || it.second.is_inference();
  });
  std::vector<std::int64_t> versions;
  versions.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) versions.push_back(tensor._version());
  return [tensors = std::move(tensors), versions = std::move(versions)]() -> std::optional<std::string> {
    for (std::size_t next = 0; next < tensors.size(); ++next) {
      if (tensors[next].second._version() != versions[next]) return tensors[next].first;
    }
    return std::nullopt;
  };
}

void check_tensor(const std::string& key, const Value& saved, const at::Tensor& live, Check& check) {
  const Value here = capture_tensor(live);
  if (const auto* view = here.get_if<TensorView>()) {
    if (is_plain(live) || saved.get_if<SavedTensor>() == nullptr ||
        saved.as<SavedTensor>().shape != view->shape || saved.as<SavedTensor>().dtype != view->dtype) {
      check.tensor(key, saved, *view);
    }
    return;
  }
  const auto* tagged = saved.get_if<Tagged>();
  const auto dtype_in = [](const Tagged& it) { return it.value().as<Map>().at("dtype"); };
  if (!tagged || tagged->tag() != here.as<Tagged>().tag() || saved_shape(saved) != saved_shape(here) ||
      dtype_in(*tagged) != dtype_in(here.as<Tagged>())) {
    check.mismatch(key, c10::str("is ", describe(saved), " in the checkpoint and ", describe(here),
                                 " here, of shape ", live.sizes(), " and dtype ", live.dtype()));
  }
}

at::Tensor new_tensor(const Value& saved, at::Device device, Loader& loader) {
  if (saved.is_none()) return {};
  if (saved.get_if<Tagged>()) return new_tagged(saved, device, loader);
  const auto& stored = saved.as<SavedTensor>();
  at::Tensor tensor = at::empty(stored.shape, at::dtype(torch_type(stored.dtype)).device(device));
  loader.read_into(stored, view_of(tensor));
  return tensor;
}

void restore_tensor(const Value& saved, const at::Tensor& live, Loader& loader) {
  if (is_plain(live)) {
    loader.read_into(saved.as<SavedTensor>(), view_of(live));
    return;
  }
  const at::NoGradGuard no_grad;
  const at::Tensor values = read_now(saved, live.device(), loader);
  if (saved.get_if<Tagged>()) {
    live.set_data(values);
  } else {
    live.copy_(values);
  }
}

}  // namespace internal

TensorView view_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !internal::is_plain(tensor) || tensor.is_meta() || tensor.is_nested()) {
    throw Error(ErrorCode::invalid_argument,
                tensor.defined() ? c10::str("a ", tensor.toString(), " tensor has no plain memory to store")
                                 : "the tensor is undefined");
  }
  // The view owns the storage rather than the tensor, because set_data() and to() can give the tensor other
  // memory.
  return {.data = tensor.data_ptr(),
          .dtype = internal::our_type(tensor.scalar_type()),
          .shape = tensor.sizes().vec(),
          .strides = tensor.strides().vec(),
          .device = internal::device_for(tensor.device()),
          .owner = std::make_shared<at::Storage>(tensor.storage())};
}

std::shared_ptr<Stateful> state_of(at::Tensor& tensor) {
  return std::make_shared<internal::TensorState>(tensor);
}

}  // namespace ckpt
