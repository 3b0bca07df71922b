#include "store/usual_layout.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <initializer_list>
#include <tuple>
#include <utility>

#include "formats/dcp/dcp.hpp"
#include "formats/fail.hpp"
#include "formats/pt/pt.hpp"
#include "formats/pt/unpickle.hpp"
#include "formats/text/time.hpp"
#include "formats/text/units.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/numbers.hpp"
#include "formats/tree/tagged.hpp"
#include "formats/tree/walk.hpp"
#include "store/distributed_layout.hpp"

namespace ckpt::internal {
namespace {

using KeyNames = std::initializer_list<const char*>;

constexpr std::array config_names{"config", "cfg", "args", "hyper_parameters", "hparams"};

bool is_tensor(const Value& value) {
  const auto* tagged = value.get_if<Tagged>();
  return tagged ? tagged->tag() == "torch.quantized" || tagged->tag().starts_with("torch.sparse_")
                : value.get_if<SavedTensor>() != nullptr;
}

bool holds_tensor(const Value& value) {
  bool found = false;
  for_each_leaf(value, "", [&](const std::string& /*path*/, const Value& leaf) { found |= is_tensor(leaf); });
  return found;
}

bool is_optimizer(const Value& value) { return entries_in(value) && entries_in(value)->find("param_groups"); }

// The Trainer and Accelerate use Distributed Checkpoint for a model under FSDP.
bool may_be_distributed(const std::string& format) {
  return format == dcp_format || format == "Hugging Face" || format == "Accelerate";
}

// Finds the model, the optimizer and the counts in another tool's checkpoint, under the keys that trainers
// commonly use, and gives them our names. Entries that it does not recognize are kept.
class LayoutConverter {
 public:
  LayoutConverter(Contents& contents, std::optional<std::int64_t> step)
      : contents_(contents),
        step_(step),
        root_(may_be_distributed(contents.info.format) ? as_plain_checkpoint(contents.state())
                                                       : contents.state()) {}

  UsualLayout run() && {
    layout_.config = contents_.config();
    if (!take_bare_part()) {
      take_parts();
      take_metadata();
      for (const auto& [key, value] : root_) {
        if (!taken_.contains(key)) add_other(key, value);
      }
      take_config();
    }
    take_counts_from_text();
    if (originals_.size() > 0) add_other(imported_name, Tagged(imported_tag, std::move(originals_)));
    return std::move(layout_);
  }

 private:
  void add_other(Key key, Value value) {
    while (layout_.state.find(key)) key = "other_" + to_string(key);
    layout_.state.set(std::move(key), std::move(value));
  }

  // The entry also stays among the parts, so that it can be tracked, and an export gives it back.
  void take_config() {
    for (const char* key : config_names) {
      if (layout_.config.is_none() && root_.find(key))
        layout_.config = config_in(key, root_.at(key)).value_or(Value());
    }
  }

  // Handles a file that holds only weights, or only an optimizer. Returns false for any other file.
  bool take_bare_part() {
    const Value whole = root_.size() == 1 && root_.find("value") ? as_state_dict(root_.at("value")) : root_;
    const Map* entries = whole.get_if<Map>();
    if (!entries) return false;
    const auto tensors =
        std::ranges::count_if(*entries, [](const Map::Entry& it) { return is_tensor(it.second); });
    const bool holds_dict = std::ranges::any_of(*entries, [](const Map::Entry& it) {
      return entries_in(it.second) && !to_string(it.first).ends_with("_extra_state");
    });
    const bool is_weights =
        2 * tensors > std::ssize(*entries) && !holds_dict && !entries->find(exported_metadata_name);
    if (is_weights || is_optimizer(whole)) layout_.state.set(is_weights ? "model" : "optimizer", whole);
    return layout_.state.size() > 0;
  }

  // Takes the first of `keys` whose value fits. A list becomes several numbered parts, because Lightning
  // stores lists of optimizers and schedulers.
  void take_part(const std::string& name, KeyNames keys, bool (*fits)(const Value&)) {
    for (const char* key : keys) {
      const Value* found = root_.find(key);
      if (!found) continue;
      const List parts = found->get_if<List>() ? found->as<List>() : List{as_state_dict(*found)};
      if (parts.empty() || !std::ranges::all_of(parts, fits)) continue;
      for (std::size_t index = 0; index < parts.size(); ++index)
        layout_.state.set(index == 0 ? name : fmt::format("{}_{}", name, index), parts[index]);
      taken_.insert(key);
      return;
    }
  }

  void take_parts() {
    const auto is_dict = [](const Value& it) { return entries_in(it) != nullptr; };
    take_part("model", {"model", "model_state_dict", "state_dict", "model_state", "net", "module"},
              [](const Value& it) { return it.get_if<Map>() && holds_tensor(it); });
    take_part("optimizer",
              {"optimizer", "optimizer_state_dict", "optimizer_states", "optimizer_state", "optim"},
              is_optimizer);
    if (root_.find("optimizer") && !layout_.state.find("optimizer") && contents_.info.format != "llm.c")
      layout_.warnings.emplace_back(
          "its 'optimizer' is not the state_dict() of a torch.optim optimizer; it is kept as it is");
    take_part("scheduler", {"scheduler", "scheduler_state_dict", "lr_scheduler", "lr_schedulers"}, is_dict);
    take_part("scaler", {"scaler", "scaler_state_dict"}, is_dict);
  }

  std::optional<double> number_in(const Value& value) { return internal::number_in(value, contents_); }

  const Value* take_original(const char* key) {
    const Value* value = root_.find(key);
    if (!value || entries_in(*value)) return nullptr;
    taken_.insert(key);
    originals_.set(key, *value);
    return value;
  }

  void set_count(const std::string& name, std::int64_t& count, std::optional<double> number) {
    if (number && *number >= 0 && *number < 1e18 && layout_.known.insert(name).second)
      count = static_cast<std::int64_t>(*number);
  }

  // A second key with the same number is taken as another name for the count. With a different number it
  // means something else, and is left alone.
  void take_count(const std::string& name, std::int64_t& count, KeyNames keys) {
    for (const char* key : keys) {
      if (layout_.known.contains(name) &&
          (!root_.find(key) || number_in(root_.at(key)) != static_cast<double>(count)))
        continue;
      if (const Value* value = take_original(key)) set_count(name, count, number_in(*value));
    }
  }

  void take_metadata() {
    Metadata& metadata = layout_.metadata;
    take_count("step", metadata.at.step, {"global_step", "step", "global_steps", "iter_num", "iteration"});
    if (step_ && *step_ != metadata.at.step)
      originals_ = map_children(originals_, [&](const Value&) { return Value(*step_); }).as<Map>();
    take_count("epoch", metadata.at.epoch, {"epoch"});
    if (const Value* epoch = originals_.find("epoch");
        epoch && number_in(*epoch) > static_cast<double>(metadata.at.epoch) && !root_.find("batch_index"))
      layout_.warnings.push_back(fmt::format(
          "it was saved at epoch {}, with no batch index; manager.batches() will start that epoch again",
          describe(*epoch)));
    take_count("batch_index", metadata.at.batch_index, {"batch_index", "batch_idx"});
    if (const Value* loss = take_original("loss")) metadata.loss = number_in(*loss);
    if (const Value* time = take_original("timestamp")) {
      const double seconds = number_in(*time).value_or(0);
      if (seconds > 0 && seconds < 1e11)
        metadata.timestamp = Timestamp(std::chrono::microseconds(std::llround(seconds * 1e6)));
      if (const auto* text = time->get_if<std::string>())
        metadata.timestamp = parse_loose_timestamp(*text).value_or(Timestamp{});
    }
    take_position_from_lightning();
    take_exported_metadata();
  }

  const Value* at_path(KeyNames keys) const {
    const Map* map = &root_;
    const Value* value = nullptr;
    for (const char* key : keys) {
      value = map ? map->find(key) : nullptr;
      map = value ? entries_in(*value) : nullptr;
    }
    return value;
  }

  // Lightning's `epoch` is the one that it was in, while ours is the epoch of the next batch.
  void take_position_from_lightning() {
    const Value* done = at_path({"loops", "fit_loop", "epoch_loop.batch_progress", "current", "processed"});
    const Value* was_last = at_path({"loops", "fit_loop", "epoch_loop.batch_progress", "is_last_batch"});
    const Value* started = at_path({"loops", "fit_loop", "epoch_progress", "current", "started"});
    if (!done || !was_last || !started) return;
    const double epochs = number_in(*started).value_or(0);
    const bool is_over = *was_last == Value(true);
    layout_.known.erase("epoch");
    set_count("epoch", layout_.metadata.at.epoch, std::max(is_over ? epochs : epochs - 1, 0.0));
    set_count("batch_index", layout_.metadata.at.batch_index, is_over ? 0 : number_in(*done));
  }

  void take_exported_metadata() {
    const Value* samples = at_path({exported_metadata_name, "samples"});
    const Value* epoch_samples = at_path({exported_metadata_name, "epoch_samples"});
    const Value* metrics = at_path({exported_metadata_name, "metrics"});
    const Value* config = at_path({exported_metadata_name, "config"});
    if (!samples || !epoch_samples || !metrics || !metrics->get_if<Map>() || !config || holds_tensor(*config))
      return;
    taken_.insert(exported_metadata_name);
    set_count("samples", layout_.metadata.at.samples, number_in(*samples));
    set_count("epoch_samples", layout_.metadata.at.epoch_samples, number_in(*epoch_samples));
    for (const auto& [name, value] : metrics->as<Map>()) {
      if (const auto number = number_in(value)) layout_.metadata.metrics[to_string(name)] = *number;
    }
    layout_.config = *config;
  }

  // The metadata of a safetensors file is all text. The names with "ss_" are kohya's.
  void take_counts_from_text() {
    const Map* texts = contents_.config().get_if<Map>();
    Progress& at = layout_.metadata.at;
    for (const auto& [key, name, count] : {std::tuple{"step", "step", &at.step},
                                           {"global_step", "step", &at.step},
                                           {"ss_steps", "step", &at.step},
                                           {"epoch", "epoch", &at.epoch},
                                           {"ss_epoch", "epoch", &at.epoch}}) {
      const auto* text = texts && texts->find(key) ? texts->at(key).get_if<std::string>() : nullptr;
      if (text && !text->empty() && text->size() < 16 &&
          text->find_first_not_of("0123456789") == std::string::npos)
        set_count(name, *count, parse_number(*text));
    }
  }

  Contents& contents_;
  std::optional<std::int64_t> step_;
  const Map root_;
  UsualLayout layout_;
  Map originals_;
  std::set<Key> taken_;
};

}  // namespace

std::optional<Value> config_in(const Key& key, const Value& value) {
  if (std::ranges::count(config_names, to_string(key)) == 0 || holds_tensor(value)) return std::nullopt;
  const Value* object = content_if(value, object_tag);
  const Map* fields = object ? object->get_if<Map>() : nullptr;
  const bool is_namespace = fields && fields->find("state") && fields->find("class") &&
                            fields->at("class") == Value("argparse.Namespace");
  const Map* entries = entries_in(is_namespace ? fields->at("state") : value);
  return entries ? std::optional<Value>(*entries) : std::nullopt;
}

std::optional<double> number_in(const Value& given, Contents& contents) {
  std::set<std::string> ignored;
  const Value value = with_plain_types(given, ignored);
  if (const auto* number = value.get_if<std::int64_t>()) return static_cast<double>(*number);
  if (const auto* number = value.get_if<double>()) return *number;
  const auto* tensor = value.get_if<SavedTensor>();
  if (!tensor || element_count(tensor->shape) != 1 || !is_numeric(tensor->dtype)) return std::nullopt;
  Bytes bytes(size_of(tensor->dtype));
  contents.read(*tensor, 0, bytes);
  return read_number(tensor->dtype, bytes.data());
}

std::uint64_t tensor_bytes_in(const Value& tree) {
  std::set<std::size_t> seen;
  std::uint64_t bytes = 0;
  for_each_leaf(tree, "", [&](const std::string& /*path*/, const Value& leaf) {
    const auto* tensor = leaf.get_if<SavedTensor>();
    if (tensor && seen.insert(tensor->id).second) bytes += byte_size(tensor->dtype, tensor->shape);
  });
  return bytes;
}

UsualLayout usual_layout(Contents& contents, std::optional<std::int64_t> step) {
  if (contents.info.format != CheckpointInfo().format) return LayoutConverter(contents, step).run();
  return {contents.state(),
          contents.config(),
          contents.info.metadata.value_or(Metadata{}),
          {"step", "epoch", "batch_index", "samples"}};
}

}  // namespace ckpt::internal
