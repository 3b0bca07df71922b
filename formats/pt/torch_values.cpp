#include <algorithm>
#include <array>

#include "formats/fail.hpp"
#include "formats/pt/unpickle.hpp"
#include "formats/tree/layout.hpp"

namespace ckpt::internal {
namespace {

using StorageName = std::pair<std::string_view, DType>;
constexpr std::array<StorageName, 17> storage_names{{{"Float", DType::float32},
                                                     {"Double", DType::float64},
                                                     {"Half", DType::float16},
                                                     {"BFloat16", DType::bfloat16},
                                                     {"Long", DType::int64},
                                                     {"Int", DType::int32},
                                                     {"Short", DType::int16},
                                                     {"Char", DType::int8},
                                                     {"Byte", DType::uint8},
                                                     {"Bool", DType::boolean},
                                                     {"ComplexFloat", DType::complex64},
                                                     {"ComplexDouble", DType::complex128},
                                                     {"QInt8", DType::qint8},
                                                     {"QUInt8", DType::quint8},
                                                     {"QInt32", DType::qint32},
                                                     {"QUInt4x2", DType::quint4x2},
                                                     {"QUInt2x4", DType::quint2x4}}};

Tuple tuple_of(const Shape& shape) { return {List(shape.begin(), shape.end())}; }

// The arguments begin with the storage, the offset, the shape and the strides.
StoredTensor view_in_storage(const List& arguments, const ForeignFile& file) {
  StoredTensor tensor = file.tensor(argument_of(arguments, 0).as<SavedTensor>());
  if (__builtin_add_overflow(tensor.offset, argument_of(arguments, 1).as<std::int64_t>(), &tensor.offset))
    fail(ErrorCode::damaged, "a tensor has an impossible offset");
  tensor.shape = shape_of(argument_of(arguments, 2));
  tensor.strides = shape_of(argument_of(arguments, 3));
  return tensor;
}

Value dense_tensor_of(const List& arguments, bool has_dtype, ForeignFile& file) {
  StoredTensor tensor = view_in_storage(arguments, file);
  if (has_dtype)
    tensor.dtype = dtype_named(untagged(argument_of(arguments, 6), "torch.dtype").as<std::string>())
                       .value_or(tensor.dtype);
  const std::size_t flags_at = has_dtype ? 7 : 6;
  if (const Map* flags = arguments.size() > flags_at ? arguments[flags_at].get_if<Map>() : nullptr) {
    tensor.is_conjugated = flags->find("conj") && flags->at("conj") == Value(true);
    tensor.is_negated = flags->find("neg") && flags->at("neg") == Value(true);
  }
  return file.add(std::move(tensor));
}

Value quantized_tensor_of(const List& arguments, ForeignFile& file) {
  StoredTensor tensor = view_in_storage(arguments, file);
  Map parts{{"shape", tuple_of(tensor.shape)}, {"dtype", std::string(name_of(tensor.dtype))}};
  // These two types pack several elements into a byte, so the whole storage is taken as bytes.
  if (tensor.dtype == DType::quint4x2 || tensor.dtype == DType::quint2x4)
    tensor = {tensor.storage, DType::uint8, {static_cast<std::int64_t>(tensor.storage->size())}};
  const SavedTensor packed = file.add(std::move(tensor));
  parts.set("bytes",
            SavedTensor{
                packed.id, DType::uint8, {static_cast<std::int64_t>(byte_size(packed.dtype, packed.shape))}});
  const List& scheme = sequence_of(argument_of(arguments, 4));
  parts.set("scale", argument_of(scheme, 1));
  parts.set("zero_point", argument_of(scheme, 2));
  if (scheme.size() > 3) parts.set("axis", scheme[3]);
  return Tagged("torch.quantized", std::move(parts));
}

Value sparse_tensor_of(const List& arguments) {
  const auto& layout = untagged(argument_of(arguments, 0), "torch.layout").as<std::string>();
  const List& data = sequence_of(argument_of(arguments, 1));
  const std::size_t values_at = layout == "torch.sparse_coo" ? 1 : 2;
  const auto& values = argument_of(data, values_at).as<SavedTensor>();
  Map parts{{"shape", tuple_of(shape_of(argument_of(data, values_at + 1)))},
            {"dtype", std::string(name_of(values.dtype))}};
  parts.set(values_at == 1 ? "indices" : "compressed_indices", data[0].as<SavedTensor>());
  if (values_at == 2) parts.set("plain_indices", data[1].as<SavedTensor>());
  parts.set("values", values);
  if (values_at == 1) parts.set("coalesced", data.size() > 3 && data[3] == Value(true));
  if (!layout.starts_with("torch.sparse_"))
    fail(ErrorCode::unsupported, "a tensor has the layout {}", layout);
  return Tagged(layout, std::move(parts));
}

}  // namespace

std::optional<DType> dtype_of_storage(std::string_view type) {
  if (!type.starts_with("torch.") || !type.ends_with("Storage")) return std::nullopt;
  type.remove_suffix(7);
  type.remove_prefix(type.rfind('.') + 1);
  if (type == "Untyped" || type == "_Untyped") return DType::uint8;
  const auto found = std::ranges::find(storage_names, type, &StorageName::first);
  return found == storage_names.end() ? std::nullopt : std::optional(found->second);
}

std::optional<std::string> storage_of_dtype(DType dtype) {
  const auto found = std::ranges::find(storage_names, dtype, &StorageName::second);
  return found == storage_names.end() ? std::nullopt : std::optional(fmt::format("{}Storage", found->first));
}

std::optional<Value> torch_value_of(const PickledCall& call, ForeignFile& file) {
  if (!call.name.starts_with("torch.")) return std::nullopt;
  const List& arguments = call.arguments;
  const std::string name = call.name.substr(call.name.rfind('.') + 1);
  if (name == "_rebuild_tensor" || name == "_rebuild_tensor_v2" || name == "_rebuild_tensor_v3")
    return dense_tensor_of(arguments, name.ends_with('3'), file);
  if (name == "_rebuild_qtensor") return quantized_tensor_of(arguments, file);
  if (name == "_rebuild_sparse_tensor") return sparse_tensor_of(arguments);
  // Each of these only wraps its first argument, so that argument is the value.
  if (name.starts_with("_rebuild_parameter") || name == "_rebuild_device_tensor_from_cpu_tensor" ||
      call.name == "torch.nn.parameter.Parameter" || call.name.starts_with("torch.jit._pickle."))
    return argument_of(arguments, 0);
  if (name == "_rebuild_from_type_v2" || name == "_rebuild_from_type")
    return torch_value_of({untagged(argument_of(arguments, 0), global_tag).as<std::string>(),
                           sequence_of(argument_of(arguments, 2))},
                          file);
  if (name == "_get_layout") return Tagged("torch.layout", argument_of(arguments, 0).as<std::string>());
  if (name == "TorchVersion") return argument_of(arguments, 0);
  if (call.name == "torch.Size") return Tagged("torch.Size", tuple_of(shape_of(argument_of(arguments, 0))));
  if (call.name != "torch.device") return std::nullopt;
  const std::string index = arguments.size() > 1 ? ":" + describe(arguments[1]) : "";
  return Tagged("torch.device", argument_of(arguments, 0).as<std::string>() + index);
}

}  // namespace ckpt::internal
