#include "convert/export.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/context.hpp"
#include "ckpt/convert.hpp"
#include "convert/tensor_export.hpp"
#include "foreign/scan.hpp"
#include "formats/fail.hpp"
#include "formats/pt/pt.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "formats/text/time.hpp"
#include "formats/text/units.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"
#include "store/locate.hpp"
#include "store/usual_layout.hpp"

namespace ckpt {

using namespace internal;

namespace {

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
    if (!is_kept_for_export(part)) dictionary.set(name, part);
  }
  return dictionary;
}

// If one part holds all the tensors, its name is left out of theirs, because from_pretrained expects that.
NamedTensors tensors_for_safetensors(const Map& parts, const Log& log) {
  NamedTensors tensors;
  std::vector<std::string> holders, lossy;
  for (const auto& [key, part] : parts) {
    if (is_kept_for_export(part)) continue;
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
    log.warn(
        "each tensor's name begins with the name of its part, which from_pretrained() does not expect; for "
        "that, export with --only model, or to a folder");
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

void check_file_target(FileSystem& fs, const Path& file, bool force) {
  const auto status = fs.status(file);
  if (status && status->type == FileType::directory)
    fail(ErrorCode::invalid_argument, "{} is a directory", file.native());
  if (status && !force) fail(ErrorCode::invalid_state, "{} exists; --force replaces it", file.native());
}

std::uint64_t export_file(ExportSource& source, const Path& target, bool is_safetensors, bool force) {
  const Log& log = source.log();
  std::set<std::string> replaced;
  const Value tree = with_plain_types(
      is_safetensors ? source.parts() : dictionary_for_torch(source.layout(), source.parts()), replaced);
  const NamedTensors tensors = is_safetensors ? tensors_for_safetensors(tree.as<Map>(), log) : NamedTensors();
  if (!replaced.empty() && !is_safetensors)
    log.warn("torch.load does not accept {}, so each such value is written as the nearest plain type",
             fmt::join(replaced, ", "));

  std::uint64_t total = is_safetensors ? 0 : tensor_bytes_in(tree);
  for (const auto& [name, tensor] : tensors) total += byte_size(tensor.dtype, tensor.shape);
  std::vector<SavedTensor> in_order;
  for_each_leaf(tree, "", [&](const std::string& /*path*/, const Value& leaf) {
    if (const auto* tensor = leaf.get_if<SavedTensor>()) in_order.push_back(*tensor);
  });
  const ReadTensor read = source.reader(in_order, total);
  FileSystem& fs = real_file_system();
  create_directories(fs, target.parent_path());
  std::uint64_t size = 0;
  const auto fill = [&](const Sink& sink) {
    const Sink counted = [&](ByteSpan bytes) {
      sink(bytes);
      size += bytes.size();
    };
    if (is_safetensors) {
      write_safetensors(tensors, metadata_for_safetensors(source.layout()), read, counted);
    } else {
      write_pt(tree, read, counted);
    }
  };
  PendingFile pending(fs, target, fill, Owner::caller);
  check_file_target(fs, target, force);
  pending.publish();
  return size;
}

constexpr std::array<std::string_view, 5> export_extensions{".pt", ".pth", ".bin", ".ckpt", ".safetensors"};

}  // namespace

bool internal::names_export_file(const std::filesystem::path& path) {
  return std::ranges::count(export_extensions, lowercase(path.extension().native())) > 0;
}

DType internal::parse_dtype(std::string_view text) {
  const std::map<std::string, DType> short_names{
      {"bf16", DType::bfloat16}, {"f16", DType::float16}, {"fp16", DType::float16},
      {"half", DType::float16},  {"f32", DType::float32}, {"fp32", DType::float32},
      {"float", DType::float32}, {"f64", DType::float64}, {"fp64", DType::float64}};
  std::string name = lowercase(trim(text));
  if (name.starts_with("torch.")) name.erase(0, 6);
  const auto dtype = short_names.contains(name) ? short_names.at(name) : dtype_named(name);
  if (!dtype) fail(ErrorCode::invalid_argument, "'{}' is not one of bf16, fp16, fp32 and fp64", text);
  return *dtype;
}

std::uint64_t export_checkpoint(const Checkpoint& source, const std::filesystem::path& file,
                                const ExportOptions& options) {
  const std::string extension = lowercase(file.extension().native());
  FileSystem& fs = real_file_system();
  const Path target = normalized(file);
  const std::optional<FileStatus> status = fs.status(target);
  const bool is_file = names_export_file(file);
  const bool is_folder =
      !is_file && !file.empty() && (status ? status->type == FileType::directory : !file.has_filename());
  if (!is_file && !is_folder)
    fail(ErrorCode::invalid_argument, "{} must end in one of {}, or in / for a folder", file.native(),
         fmt::join(export_extensions, ", "));
  if (is_file) check_file_target(fs, target, options.force);
  if (is_folder &&
      (is_ours(fs, target) || layout_of_entry(fs, target) || is_same_file(fs, target, source.info().path)))
    fail(ErrorCode::invalid_argument, "{} is a run or a checkpoint; export the model to a folder of its own",
         target.native());
  ExportSource exported(source, options);
  const std::uint64_t size = is_folder
                                 ? export_model_folder(exported, target, options)
                                 : export_file(exported, target, extension == ".safetensors", options.force);
  exported.warn_of_overflow();
  return size;
}

}  // namespace ckpt
