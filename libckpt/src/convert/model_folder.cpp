#include <fmt/ranges.h>

#include <algorithm>
#include <list>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "convert/tensor_export.hpp"
#include "formats/fail.hpp"
#include "formats/native/sealed_json.hpp"
#include "formats/pt/pt.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"
#include "fs/paths.hpp"

namespace ckpt::internal {
namespace {

constexpr std::uint64_t usual_shard_bytes = 5'000'000'000;

bool lies_below(const std::string& name, const std::string& path) { return name.starts_with(path + "."); }

// Removes what torch.compile adds to a name. A Manager saves names without it, but a state_dict() from
// anywhere else may have it.
std::string without_compile_wrappers(std::string name) {
  constexpr std::string_view wrapper = "._orig_mod.";
  for (std::size_t at = 0; (at = name.find(wrapper, at)) != std::string::npos;)
    name.erase(at, wrapper.size() - 1);
  return name;
}

struct ChosenModel {
  std::string path;
  ModelFiles files;
};

// Drops what lies beside an adapter, because the frozen weights may be of a kind that safetensors can't hold.
Value without_frozen_weights(const std::string& name, const Value& part,
                             const std::map<std::string, ModelFiles>& models) {
  std::vector<std::string> adapted;
  std::set<std::string> wanted;
  for (const auto& [path, files] : models) {
    if (!files.renamed) continue;
    adapted.push_back(path);
    for (const auto& [in_file, source] : *files.renamed) wanted.insert(child_path(path, source));
  }
  if (adapted.empty() || !entries_in(part)) return part;
  Map rest;
  for (const auto& [key, value] : *entries_in(part)) {
    const std::string path = without_compile_wrappers(child_path(name, to_string(key)));
    const auto holds = [&](const std::string& it) { return lies_below(path, it); };
    if (wanted.contains(path) || std::ranges::none_of(adapted, holds)) rest.set(key, value);
  }
  return rest;
}

// Under Lightning's WeightAveraging, the weights that are validated and kept in the end are in its own state.
const Value* averaged_weights(const Map& state) {
  const Map* loop = state.find("lightning") ? entries_in(state.at("lightning")) : nullptr;
  return loop && loop->find("averaging_state") ? loop->find("state_dict") : nullptr;
}

// Without `only`, the part "model" is meant if there is one.
ChosenModel choose_model(const ExportSource& source, const ExportOptions& options, NamedTensors& tensors) {
  const bool means_model = options.only.empty() && source.parts().find("model");
  const Value* averaged = means_model ? averaged_weights(source.parts()) : nullptr;
  if (averaged)
    source.log().warn(
        "exporting the averaged weights; --only model exports the weights that are being trained instead");
  const std::map<std::string, ModelFiles> described = model_files_in(source.layout().state);
  std::vector<std::string> parts;
  for (const auto& [key, part] : source.parts()) {
    const std::string name = to_string(key);
    const auto is_in_part = [&](const auto& it) { return it.first == name || lies_below(it.first, name); };
    const bool is_candidate =
        !options.only.empty() || described.empty() || std::ranges::any_of(described, is_in_part);
    if ((means_model ? name != "model" : !is_candidate) || is_kept_for_export(part)) continue;
    const std::size_t before = tensors.size();
    std::size_t others = 0;
    std::set<std::string> replaced;
    collect_tensors(
        with_plain_types(without_frozen_weights(name, averaged ? *averaged : part, described), replaced),
        name, tensors, others);
    if (tensors.size() > before) parts.push_back(name);
  }
  for (auto& [name, tensor] : tensors) name = without_compile_wrappers(name);
  std::vector<std::string> paths;
  for (const auto& [path, files] : described) {
    if (std::ranges::any_of(tensors, [&](const auto& it) { return lies_below(it.first, path); }))
      paths.push_back(path);
  }
  if (paths.size() == 1 && parts.size() == 1) return {paths[0], described.at(paths[0])};
  if (paths.empty() && parts.size() == 1) return {parts[0], {}};
  if (parts.empty()) fail(ErrorCode::unsupported, "there is no tensor to export");
  fail(ErrorCode::invalid_argument, "a folder holds one model; choose {} with --only",
       fmt::join(parts.size() > 1 ? parts : paths, " or "));
}

// Returns the tensors under the names that the model's files have for them.
NamedTensors tensors_of(const ChosenModel& model, const NamedTensors& all, bool is_selection,
                        const Log& log) {
  std::map<std::string, SavedTensor> by_name;
  NamedTensors tensors;
  for (const auto& [name, tensor] : all) {
    if (lies_below(name, model.path))
      by_name.insert(tensors.emplace_back(name.substr(model.path.size() + 1), tensor));
  }
  if (tensors.size() < all.size()) {
    const auto outside =
        std::ranges::find_if(all, [&](const auto& it) { return !lies_below(it.first, model.path); });
    log.warn("only {} is a pretrained model, so other tensors such as {} are left out", model.path,
             outside->first);
  }
  if (model.files.renamed) {
    tensors.clear();
    for (const auto& [name, source] : *model.files.renamed) {
      if (by_name.contains(source)) {
        tensors.emplace_back(name, by_name.at(source));
      } else if (!is_selection) {
        fail(ErrorCode::not_found, "{} lacks the adapter's tensor {}", model.path, source);
      }
    }
    if (tensors.size() < model.files.renamed->size())
      log.warn("--only leaves out {} of the adapter's tensors, so PEFT may not open it",
               model.files.renamed->size() - tensors.size());
  }
  // A name is left out only if the tensor that it is tied to is written.
  const std::set<std::string> tied(model.files.tied.begin(), model.files.tied.end());
  std::set<std::size_t> written;
  for (const auto& [name, tensor] : tensors) {
    if (!tied.contains(name)) written.insert(tensor.id);
  }
  std::erase_if(tensors,
                [&](const auto& it) { return tied.contains(it.first) && written.contains(it.second.id); });
  if (tensors.empty()) fail(ErrorCode::unsupported, "there is no tensor to export");
  return tensors;
}

// from_pretrained() loads the weights in the dtype that the configuration names.
std::string config_with_dtype(const std::string& text, DType dtype) {
  Json config = Json::parse(text, nullptr, false);
  if (!config.is_object()) return text;
  std::vector<Json*> objects{&config};
  for (Json& value : config) objects.push_back(&value);
  for (Json* object : objects) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (object->is_object() && object->contains(key)) (*object)[key] = name_of(dtype);
    }
  }
  return dump(config, 2) + "\n";
}

std::vector<NamedTensors> split_into_shards(const NamedTensors& tensors, std::uint64_t most_bytes) {
  std::vector<NamedTensors> shards;
  std::uint64_t filled = 0;
  for (const auto& named : tensors) {
    const std::uint64_t bytes = byte_size(named.second.dtype, named.second.shape);
    if (shards.empty() || (filled > 0 && filled + bytes > most_bytes)) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().push_back(named);
    filled += bytes;
  }
  return shards;
}

// Writes the files of one model. All are complete under temporary names before the first one appears.
class ModelFolder {
 public:
  ModelFolder(Path folder, std::string weights, std::vector<std::string> texts, bool force)
      : folder_(std::move(folder)), weights_(std::move(weights)), texts_(std::move(texts)), force_(force) {
    files_to_replace();
  }

  void add(const std::string& name, const std::function<void(const Sink&)>& fill) {
    create_directories(fs_, folder_);
    pending_.emplace_back(
        fs_, folder_ / name,
        [&](const Sink& sink) {
          fill([&](ByteSpan bytes) {
            sink(bytes);
            size_ += bytes.size();
          });
        },
        Owner::caller);
  }

  // The old weights go first, index before shards, so that a crash never leaves a mixture that opens.
  std::uint64_t publish() {
    for (const std::string& name : files_to_replace()) remove_file_if_there(fs_, folder_ / name);
    for (PendingFile& file : pending_) file.publish();
    return size_;
  }

 private:
  // Returns the weights of an earlier model. They would hide the new ones even under another name.
  std::vector<std::string> files_to_replace() const {
    std::vector<std::string> old;
    for (const std::string& name : list_if_there(fs_, folder_)) {
      const bool is_shard = name.starts_with(weights_ + "-") && name.find("-of-") != std::string::npos &&
                            name.ends_with(".safetensors");
      const bool is_entry = name == weights_ + ".safetensors" || name == weights_ + ".safetensors.index.json";
      if (!force_ && (is_shard || is_entry || std::ranges::count(texts_, name) > 0))
        fail(ErrorCode::invalid_state, "{} exists; --force replaces it", (folder_ / name).native());
      if (is_shard || is_entry) old.insert(is_entry ? old.begin() : old.end(), name);
    }
    return old;
  }

  FileSystem& fs_ = real_file_system();
  Path folder_;
  std::string weights_;
  std::vector<std::string> texts_;
  bool force_;
  std::list<PendingFile> pending_;
  std::uint64_t size_ = 0;
};

}  // namespace

std::uint64_t export_model_folder(ExportSource& source, const Path& folder, const ExportOptions& options) {
  NamedTensors all;
  ChosenModel model = choose_model(source, options, all);
  if (!model.files.problem.empty()) fail(ErrorCode::unsupported, "{}: {}", model.path, model.files.problem);
  const NamedTensors tensors = tensors_of(model, all, !options.only.empty(), source.log());
  const std::string& stem = model.files.weights;
  std::vector<std::string> text_names;
  text_names.reserve(model.files.texts.size());
  for (const auto& [name, text] : model.files.texts) text_names.push_back(name);
  if (stem != adapter_weights && try_status(real_file_system(), folder / "adapter_config.json"))
    fail(ErrorCode::invalid_state,
         "{} holds an adapter, which from_pretrained() would put on top of this model; give another folder",
         folder.native());
  ModelFolder files(folder, stem, text_names, options.force);

  std::vector<SavedTensor> in_order;
  std::uint64_t total = 0;
  for (const auto& [name, tensor] : tensors)
    total += byte_size(in_order.emplace_back(tensor).dtype, tensor.shape);
  const ReadTensor read = source.reader(in_order, total);
  const auto add_text = [&](const std::string& name, const std::string& text) {
    files.add(name, [&](const Sink& sink) { sink(bytes_of(text)); });
  };
  for (const auto& [name, text] : model.files.texts)
    add_text(name, options.dtype && name == "config.json" ? config_with_dtype(text, *options.dtype) : text);
  // PEFT reads neither shards nor an index.
  const bool is_adapter = stem == adapter_weights;
  const std::vector<NamedTensors> shards =
      is_adapter ? std::vector<NamedTensors>{tensors}
                 : split_into_shards(tensors, options.max_shard_bytes.value_or(usual_shard_bytes));
  Json::object_t places;
  for (std::size_t number = 1; number <= shards.size(); ++number) {
    const std::string name = shards.size() == 1
                                 ? stem + ".safetensors"
                                 : fmt::format("{}-{:05}-of-{:05}.safetensors", stem, number, shards.size());
    files.add(name, [&](const Sink& sink) {
      write_safetensors(shards[number - 1], {{"format", "pt"}}, read, sink);
    });
    for (const auto& [tensor_name, tensor] : shards[number - 1]) places.emplace_back(tensor_name, name);
  }
  if (!is_adapter)
    add_text(stem + ".safetensors.index.json",
             dump({{"metadata", {{"total_size", total}}}, {"weight_map", places}}, 2) + "\n");
  const std::uint64_t size = files.publish();
  if (model.files.texts.empty() && !try_status(real_file_system(), folder / "config.json"))
    source.log().warn(
        "the checkpoint has no configuration of its model; from_pretrained() needs a config.json in {}",
        folder.native());
  return size;
}

}  // namespace ckpt::internal
