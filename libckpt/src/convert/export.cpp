#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/context.hpp"
#include "ckpt/convert.hpp"
#include "convert/parts.hpp"
#include "convert/progress.hpp"
#include "formats/fail.hpp"
#include "formats/native/index.hpp"
#include "formats/pt/pt.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "formats/text/time.hpp"
#include "formats/text/units.hpp"
#include "formats/tree/cast.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"
#include "store/usual_layout.hpp"

namespace ckpt {

using namespace internal;

namespace {

// Gives tensors another dtype in the tree, and casts them as they are read.
class Caster {
 public:
  Caster(Contents& contents, std::optional<DType> dtype) : contents_(contents), dtype_(dtype) {
    if (dtype && !can_cast(*dtype))
      fail(ErrorCode::invalid_argument,
           "tensors can be cast to float16, bfloat16, float32 or float64, not to {}", name_of(*dtype));
  }

  // An optimizer's step count and the parts of a sparse or quantized tensor are not cast, because they are
  // not weights.
  Value apply(const Value& value) {
    if (!dtype_) return value;
    if (const Map* entries = entries_in(value)) {
      Map cast;
      for (const auto& [key, child] : *entries) cast.set(key, key == Key("step") ? child : apply(child));
      return value.get_if<Map>() ? Value(std::move(cast)) : Tagged(value.as<Tagged>().tag(), std::move(cast));
    }
    const auto* tensor = value.get_if<SavedTensor>();
    if (!tensor) return map_children(value, [this](const Value& child) { return apply(child); });
    if (!can_cast(tensor->dtype) || tensor->dtype == *dtype_) return value;
    // The cast tensor gets its own id, because the same tensor may also appear where it is not cast.
    const SavedTensor cast{~tensor->id, *dtype_, tensor->shape};
    originals_.emplace(cast.id, *tensor);
    return cast;
  }

  const SavedTensor& original_of(const SavedTensor& tensor) const {
    const auto original = originals_.find(tensor.id);
    return original == originals_.end() ? tensor : original->second;
  }

  void read(const SavedTensor& tensor, std::uint64_t first_byte, std::span<std::byte> packed) {
    const auto original = originals_.find(tensor.id);
    if (original == originals_.end()) return contents_.read(tensor, first_byte, packed);
    const DType from = original->second.dtype;
    const std::size_t elements = packed.size() / size_of(tensor.dtype), per_read = stream_bytes / 8;
    for (std::size_t done = 0; done < elements; done += per_read) {
      buffer_.resize(std::min(per_read, elements - done) * size_of(from));
      contents_.read(original->second, (first_byte / size_of(tensor.dtype) + done) * size_of(from), buffer_);
      has_overflowed |=
          !cast_floats(from, buffer_, tensor.dtype, packed.data() + done * size_of(tensor.dtype));
    }
  }

  bool has_overflowed = false;

 private:
  Contents& contents_;
  std::optional<DType> dtype_;
  std::map<std::size_t, SavedTensor> originals_;
  Bytes buffer_;
};

// If keys collide, an imported file's own values replace our metadata, and tracked state replaces both.
Map dictionary_for_torch(const UsualLayout& layout, const Map& parts) {
  const Metadata& metadata = layout.metadata;
  Map dictionary{{"epoch", metadata.at.epoch}, {"batch_index", metadata.at.batch_index}};
  if (layout.known.contains("step")) dictionary.set("step", metadata.at.step);
  dictionary.set("loss", metadata.loss ? Value(*metadata.loss) : Value());
  dictionary.set("timestamp", format_timestamp(metadata.timestamp));
  Map metrics;
  for (const auto& [name, value] : metadata.metrics) metrics.set(name, value);
  dictionary.set(exported_metadata_name, Map{{"samples", metadata.at.samples},
                                             {"epoch_samples", metadata.at.epoch_samples},
                                             {"metrics", std::move(metrics)},
                                             {"config", layout.config}});
  for (const auto& [name, part] : layout.state) {
    if (!is_imported_metadata(part)) continue;
    for (const auto& [key, value] : part.as<Tagged>().value().as<Map>()) dictionary.set(key, value);
  }
  for (const auto& [name, part] : parts) {
    if (!is_imported_metadata(part)) dictionary.set(name, part);
  }
  return dictionary;
}

using NamedTensors = std::vector<std::pair<std::string, SavedTensor>>;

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

// If one part holds all the tensors, its name is left out of theirs, because from_pretrained expects that.
NamedTensors tensors_for_safetensors(const Map& parts, const Log& log) {
  NamedTensors tensors;
  std::vector<std::string> holders, lossy;
  for (const auto& [key, part] : parts) {
    if (is_imported_metadata(part)) continue;
    const std::size_t before = tensors.size();
    std::size_t others = 0;
    collect_tensors(part, to_string(key), tensors, others);
    if (tensors.size() > before) holders.push_back(to_string(key));
    if (others > 0) lossy.push_back(to_string(key));
  }
  if (tensors.empty())
    fail(ErrorCode::unsupported, "there is no tensor to export, and safetensors holds nothing else");
  if (!lossy.empty())
    log.warn("safetensors holds only tensors, so other values of {} are left out", fmt::join(lossy, ", "));
  if (holders.size() > 1 && parts.find("model"))
    log.warn("each name begins with its part's; for from_pretrained, export with --only model");
  for (auto& [name, tensor] : tensors) {
    if (holders.size() == 1 && name != holders[0]) name.erase(0, holders[0].size() + 1);
  }
  return tensors;
}

std::map<std::string, std::string> metadata_for_safetensors(const UsualLayout& layout) {
  std::map<std::string, std::string> metadata;
  if (const Map* config = layout.config.get_if<Map>()) {
    for (const auto& [key, value] : *config) {
      if (const auto* text = value.get_if<std::string>()) metadata[to_string(key)] = *text;
    }
  }
  metadata["format"] = "pt";
  if (layout.known.contains("step")) metadata["step"] = std::to_string(layout.metadata.at.step);
  return metadata;
}

void check_target(FileSystem& fs, const Path& file, bool force) {
  const auto status = fs.status(file);
  if (status && status->type == FileType::directory)
    fail(ErrorCode::invalid_argument, "{} is a directory", file.native());
  if (status && !force) fail(ErrorCode::invalid_state, "{} exists; --force replaces it", file.native());
}

}  // namespace

std::uint64_t export_checkpoint(const Checkpoint& source, const std::filesystem::path& file,
                                const ExportOptions& options) {
  constexpr std::array<std::string_view, 5> extensions{".pt", ".pth", ".bin", ".ckpt", ".safetensors"};
  const std::string extension = lowercase(file.extension().native());
  if (std::ranges::count(extensions, extension) == 0)
    fail(ErrorCode::invalid_argument, "{} must end in one of {}", file.native(), fmt::join(extensions, ", "));
  FileSystem& fs = real_file_system();
  const Path target = normalized(file);
  check_target(fs, target, options.force);

  const Log log(options.log);
  Contents& contents = Contents::of(source);
  Caster caster(contents, options.dtype);
  UsualLayout layout = usual_layout(contents);
  if (layout.metadata.timestamp == Timestamp{})
    layout.metadata.timestamp = source.info().metadata.value_or(Metadata{}).timestamp;
  if (source.info().series.find("{step}") != std::string::npos && layout.known.insert("step").second)
    layout.metadata.at.step = source.info().step;
  const bool is_safetensors = extension == extensions.back();
  Map parts;
  for (const auto& [name, part] : select_parts(layout.state, options.only, source.info().id)) {
    if (!ranks_in(part) || !options.only.empty()) parts.set(name, caster.apply(part));
  }
  std::set<std::string> replaced;
  const Value tree = with_plain_types(is_safetensors ? parts : dictionary_for_torch(layout, parts), replaced);
  const NamedTensors tensors = is_safetensors ? tensors_for_safetensors(tree.as<Map>(), log) : NamedTensors();
  if (!replaced.empty() && !is_safetensors)
    log.warn("torch.load takes no {}; each is written as the nearest plain type", fmt::join(replaced, ", "));

  std::uint64_t total = is_safetensors ? 0 : tensor_bytes_in(tree);
  for (const auto& [name, tensor] : tensors) total += byte_size(tensor.dtype, tensor.shape);
  const Tick tick = ticks_toward(total + contents.bytes_to_check(), options.progress);
  with_context(source.info().id, [&] { contents.check(tick); });
  std::vector<SavedTensor> in_order;
  for_each_leaf(tree, "", [&](const std::string& /*path*/, const Value& leaf) {
    if (const auto* tensor = leaf.get_if<SavedTensor>()) in_order.push_back(caster.original_of(*tensor));
  });
  contents.expect(in_order);
  const ReadTensor read = [&](const SavedTensor& tensor, std::uint64_t first_byte,
                              std::span<std::byte> packed) {
    with_context(source.info().id, [&] { caster.read(tensor, first_byte, packed); });
    tick(packed.size());
  };
  create_directories(fs, target.parent_path());
  std::uint64_t size = 0;
  const auto fill = [&](const Sink& sink) {
    const Sink counted = [&](ByteSpan bytes) {
      sink(bytes);
      size += bytes.size();
    };
    if (is_safetensors) {
      write_safetensors(tensors, metadata_for_safetensors(layout), read, counted);
    } else {
      write_pt(tree, read, counted);
    }
  };
  PendingFile pending(fs, target, fill, Owner::caller);
  check_target(fs, target, options.force);
  pending.publish();
  if (caster.has_overflowed)
    log.warn("some numbers are too large for {}, and became infinite", name_of(*options.dtype));
  return size;
}

}  // namespace ckpt
