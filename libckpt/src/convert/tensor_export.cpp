#include "convert/tensor_export.hpp"

#include <algorithm>

#include "convert/parts.hpp"
#include "convert/progress.hpp"
#include "formats/fail.hpp"
#include "formats/native/index.hpp"
#include "formats/tree/cast.hpp"
#include "formats/tree/walk.hpp"

namespace ckpt::internal {

ExportSource::ExportSource(const Checkpoint& checkpoint, const ExportOptions& options)
    : contents_(Contents::of(checkpoint)), options_(options), log_(options.log) {
  if (options.dtype && !can_cast(*options.dtype))
    fail(ErrorCode::invalid_argument,
         "tensors can be cast to float16, bfloat16, float32 or float64, not to {}", name_of(*options.dtype));
  const CheckpointInfo& info = checkpoint.info();
  layout_ = usual_layout(contents_);
  if (layout_.metadata.timestamp == Timestamp{})
    layout_.metadata.timestamp = info.metadata.value_or(Metadata{}).timestamp;
  if (info.series.find("{step}") != std::string::npos && layout_.known.insert("step").second)
    layout_.metadata.at.step = info.step;
  for (const auto& [name, part] : select_parts(layout_.state, options.only, info.id)) {
    if (!ranks_in(part) || !options.only.empty()) parts_.set(name, cast(part));
  }
}

// An optimizer's step count and the parts of a sparse or quantized tensor are not cast, because they are not
// weights.
Value ExportSource::cast(const Value& value) {
  if (!options_.dtype) return value;
  if (const Map* entries = entries_in(value)) {
    Map result;
    for (const auto& [key, child] : *entries) result.set(key, key == Key("step") ? child : cast(child));
    return value.get_if<Map>() ? Value(std::move(result))
                               : Tagged(value.as<Tagged>().tag(), std::move(result));
  }
  const auto* tensor = value.get_if<SavedTensor>();
  if (!tensor) return map_children(value, [this](const Value& child) { return cast(child); });
  if (!can_cast(tensor->dtype) || tensor->dtype == *options_.dtype) return value;
  // The cast tensor gets its own id, because the same tensor may also appear where it is not cast.
  const SavedTensor result{~tensor->id, *options_.dtype, tensor->shape};
  originals_.emplace(result.id, *tensor);
  return result;
}

void ExportSource::read(const SavedTensor& tensor, std::uint64_t first_byte, std::span<std::byte> packed) {
  const auto original = originals_.find(tensor.id);
  if (original == originals_.end()) return contents_.read(tensor, first_byte, packed);
  const DType from = original->second.dtype;
  const std::size_t elements = packed.size() / size_of(tensor.dtype), per_read = stream_bytes / 8;
  for (std::size_t done = 0; done < elements; done += per_read) {
    buffer_.resize(std::min(per_read, elements - done) * size_of(from));
    contents_.read(original->second, (first_byte / size_of(tensor.dtype) + done) * size_of(from), buffer_);
    has_overflowed_ |=
        !cast_floats(from, buffer_, tensor.dtype, packed.data() + done * size_of(tensor.dtype));
  }
}

ReadTensor ExportSource::reader(const std::vector<SavedTensor>& tensors, std::uint64_t total_bytes) {
  const Tick tick = ticks_toward(total_bytes + contents_.bytes_to_check(), options_.progress);
  with_context(contents_.info.id, [&] { contents_.check(tick); });
  std::vector<SavedTensor> stored;
  stored.reserve(tensors.size());
  for (const SavedTensor& it : tensors)
    stored.push_back(originals_.contains(it.id) ? originals_.at(it.id) : it);
  contents_.expect(stored);
  return [this, tick](const SavedTensor& tensor, std::uint64_t first_byte, std::span<std::byte> packed) {
    with_context(contents_.info.id, [&] { read(tensor, first_byte, packed); });
    tick(packed.size());
  };
}

void ExportSource::warn_of_overflow() const {
  if (has_overflowed_ && options_.dtype)
    log_.warn("some numbers are too large for {}, and became infinite", name_of(*options_.dtype));
}

void collect_tensors(const Value& value, const std::string& path, NamedTensors& tensors,
                     std::size_t& others) {
  if (const auto* tagged = value.get_if<Tagged>()) {
    if (is_module_metadata(value)) return;
    if (tagged->tag() == "torch.quantized" || tagged->tag() == "torch.subclass" ||
        tagged->tag().starts_with("torch.sparse_"))
      fail(ErrorCode::unsupported, "{} is a {} tensor, which safetensors can't hold; export to .pt", path,
           tagged->tag());
    return collect_tensors(tagged->value(), path, tensors, others);
  }
  if (const auto* tensor = value.get_if<SavedTensor>()) {
    tensors.emplace_back(path, *tensor);
    return;
  }
  const auto visit = [&](const std::string& key, const Value& child) {
    collect_tensors(child, child_path(path, key), tensors, others);
  };
  if (!for_each_child(value, visit) && !value.is_none()) ++others;
}

}  // namespace ckpt::internal
