#include "foreign/folders.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "foreign/contents.hpp"
#include "foreign/series.hpp"
#include "formats/dcp/dcp.hpp"
#include "formats/fail.hpp"
#include "formats/foreign/loose_json.hpp"
#include "formats/tree/walk.hpp"
#include "store/model_files.hpp"

namespace ckpt::internal {
namespace {

constexpr std::string_view trainer_state_name = "trainer_state.json";
constexpr std::array weights_names{"model.safetensors",         "model.safetensors.index.json",
                                   "pytorch_model.bin",         "pytorch_model.bin.index.json",
                                   "adapter_model.safetensors", "adapter_model.bin"};

void list_below(FileSystem& fs, const Path& folder, const Path& inside, const FolderLayout& layout,
                FolderListing& listing) {
  const std::vector<std::string> names = list_if_there(fs, folder / inside);
  // PEFT writes a model card beside each adapter.
  const bool has_card = std::ranges::count(names, "adapter_config.json") > 0;
  for (const std::string& name : names) {
    const std::string path = inside / name;
    const bool is_wanted = is_file_of(layout, path) || (has_card && name == "README.md");
    const bool may_descend = may_hold_files_of(layout, path);
    if (!is_wanted && !may_descend) continue;
    const auto status = fs.status(folder / path);
    if (status && status->type == FileType::directory && !status->is_symlink) {
      if (!may_descend) continue;
      list_below(fs, folder, path, layout, listing);
      listing.subfolders.push_back(path);
    } else if (is_wanted) {
      listing.files.push_back(path);
    }
  }
}

void add_trainer_state(const std::string& text, Map& root, ForeignFile& folder) {
  const Value parsed = parse_loose_json(text);
  const Map& state = parsed.as<Map>();
  const Value& step = state.at("global_step");
  Map metrics;
  if (const Value* history = state.find("log_history")) {
    for (const Value& entry : history->as<List>()) {
      if (const Value* at = entry.as<Map>().find("step"); !at || *at != step) continue;
      for (const auto& [name, value] : entry.as<Map>()) {
        if (value.get_if<double>() && name != Key("epoch")) metrics.set(name, value);
      }
    }
  }
  root.set("trainer", Map{{"state", text}});
  root.set("global_step", step);
  if (const Value* epoch = state.find("epoch")) root.set("epoch", *epoch);
  if (const Value* loss = metrics.find("loss")) root.set("loss", *loss);
  const Value* best = state.find("best_model_checkpoint");
  const Value* planned = state.find("max_steps");
  folder.config = Map{{"best", best ? *best : Value()},
                      {"max_steps", planned ? *planned : Value()},
                      {"metrics", std::move(metrics)}};
}

bool has_part(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// A shard is opened through its index. The Trainer's arguments are a pickle of its own classes.
bool holds_tensors(const Path& path) {
  const std::string name = path.filename();
  if (has_part(name, "-of-") || name == "training_args.bin") return false;
  return stem_of(name) != name || name.ends_with(".pkl") || name.ends_with(".index.json");
}

// Returns the name under which a file's contents appear in the state: "optimizer" for optimizer.bin, and
// "unet" for unet/diffusion_pytorch_model.safetensors.
std::string part_named_by(const Path& path) {
  const std::string name = path.filename(), stem = name.substr(0, name.find('.'));
  const bool is_whole_model = stem == "model" || stem.ends_with("_model");
  std::string part =
      is_whole_model && path.has_parent_path() ? path.parent_path() : path.parent_path() / stem;
  std::ranges::replace(part, '/', '_');
  return part;
}

// Opens every file of one folder, and decides which of them become parts of its state. The others are only
// checked, because the tool can't resume without them.
class FolderReader {
 public:
  FolderReader(FileSystem& fs, Path folder, const FolderLayout& layout)
      : fs_(fs), pool_(fs), folder_(std::move(folder)), layout_(layout) {}

  ForeignFile run() && {
    const FolderListing listing = list_folder(fs_, folder_, layout_);
    const auto weights = std::ranges::find_first_of(weights_names, listing.files);
    has_model_ = has_weights_ = weights != weights_names.end();
    if (has_model_)
      root_.set("model", whole_.absorb(open_named(pool_, folder_ / *weights, open_foreign_file)));
    std::vector<Path> distributed;
    for (const Path path : listing.files) {
      const bool is_shard = path.extension() == ".distcp";
      if (is_shard && std::ranges::count(distributed, path.parent_path()) == 0)
        add_distributed(distributed.emplace_back(path.parent_path()));
    }
    for (const std::string& path : listing.files) {
      if (holds_tensors(path) && std::ranges::count(weights_names, path) == 0) add_file(path);
    }
    if (!has_weights_ && &layout_ == &unknown_layout())
      fail(ErrorCode::unsupported, "it has no file of weights in a format that can be read");
    if (!has_weights_) fail(ErrorCode::damaged, "it has no file of weights");
    if (has_model_) add_model_files(*weights);
    if (const auto text = read_file(fs_, folder_ / trainer_state_name, foreign_json_bytes))
      within_file(trainer_state_name, [&] { add_trainer_state(*text, root_, whole_); });
    whole_.format = layout_.tool;
    // A folder that holds one file is that file's checkpoint.
    const bool is_wrapper = root_.size() == 1 && !has_model_ && distributed.empty();
    whole_.root = is_wrapper ? Value(root_.begin()->second) : Value(std::move(root_));
    return std::move(whole_);
  }

 private:
  // Beside its model, the Trainer may have the same weights again for FSDP or DeepSpeed.
  bool is_part(const std::string& path) const {
    if (path.starts_with("rng_state") || path.starts_with("random_states")) return false;
    return !has_model_ || &layout_ != &trainer_layout() ||
           (path.ends_with(".pt") && path.find('/') == std::string::npos);
  }

  void add_distributed(const Path& inside) {
    const auto open = [&](const std::string& name) {
      return within_file(inside / name, [&] { return pool_.open(folder_ / inside / name); });
    };
    const Value state = whole_.absorb(parse_dcp(open));
    has_weights_ |= !is_companion(inside.native());
    if (!is_part(inside)) return;
    for (const auto& [key, value] : state_in(state))
      root_.set(root_.find(key) ? Key(inside / to_string(key)) : key, value);
  }

  void add_file(const std::string& path) {
    const std::string name = Path(path).filename();
    const bool is_unknown = &layout_ == &unknown_layout();
    const bool is_weights = has_part(name, "model") || has_part(name, "weights");
    try {
      ForeignFile file = open_named(pool_, folder_ / path, open_foreign_file);
      if (!is_part(path)) file.warnings.clear();
      const Value state = whole_.absorb(file);
      const std::string part = part_named_by(path);
      if (path == "meta.pt" && layout_.tool == dcp_format && entries_in(state)) {
        // Lightning stores all of its checkpoint in this file, except for the weights and the optimizers.
        for (const auto& [key, value] : *entries_in(state))
          root_.set(root_.find(key) ? Key("meta_" + to_string(key)) : key, value);
      } else if (is_part(path)) {
        root_.set(root_.find(part) ? path : part, state);
      }
      has_weights_ |= is_weights || (is_unknown && !is_companion(name));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unsupported || (!is_unknown && (is_weights || has_part(name, "optim"))))
        throw;
      if (is_part(path)) whole_.warnings.push_back(fmt::format("a file is left out: {}", error.what()));
    }
  }

  // With these, an export writes a folder that from_pretrained() opens, also after an import.
  void add_model_files(std::string_view weights) {
    ModelFiles model{.weights = weights.starts_with(adapter_weights) ? adapter_weights : "model"};
    for (const char* name : {"config.json", "generation_config.json", "adapter_config.json"}) {
      if (auto text = read_file(fs_, folder_ / name, foreign_json_bytes))
        model.texts[name] = std::move(*text);
    }
    if (!model.texts.empty()) root_.set(model_files_name, model_files_entry("model", model));
  }

  FileSystem& fs_;
  FilePool pool_;
  Path folder_;
  const FolderLayout& layout_;
  ForeignFile whole_;
  Map root_;
  bool has_model_ = false;  // It has weights under one of `weights_names`.
  bool has_weights_ = false;
};

}  // namespace

FolderListing list_folder(FileSystem& fs, const Path& folder, const FolderLayout& layout) {
  FolderListing listing;
  list_below(fs, folder, "", layout, listing);
  std::ranges::sort(listing.files);
  std::ranges::stable_partition(listing.files,
                                [&](const std::string& it) { return is_marker_of(layout, it); });
  return listing;
}

bool is_model_folder(FileSystem& fs, const Path& folder) {
  return std::ranges::any_of(weights_names,
                             [&](const char* name) { return fs.status(folder / name).has_value(); });
}

ForeignFile open_folder(FileSystem& fs, const Path& folder, const FolderLayout& layout) {
  return FolderReader(fs, folder, layout).run();
}

}  // namespace ckpt::internal
