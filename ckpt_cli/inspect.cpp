#include <fmt/ranges.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "api/tree.hpp"
#include "api/windows.hpp"
#include "command.hpp"
#include "describe.hpp"
#include "json.hpp"
#include "output.hpp"

namespace ckpt::cli {

using namespace internal;

namespace {

struct TensorRow {
  std::string name;
  SavedTensor tensor;
  std::string tied_to{};
  std::optional<TensorStats> stats{};
};

std::vector<TensorRow> tensors_in(const Value& tree, const std::string& path) {
  std::vector<TensorRow> rows;
  std::map<std::size_t, std::string> first_names;
  for_each_leaf(tree, path, [&](const std::string& name, const Value& leaf) {
    const auto* tensor = leaf.get_if<SavedTensor>();
    if (!tensor) return;
    const auto [first, is_new] = first_names.try_emplace(tensor->id, name);
    rows.push_back({name, *tensor, is_new ? "" : first->second});
  });
  return rows;
}

std::uint64_t bytes_in(const TensorRow& row) { return byte_size(row.tensor.dtype, row.tensor.shape); }

// This JSON is for reading and can't be restored: tuples become arrays, keys become text, and bytes become
// their count and hash.
Json tree_json(const Value& value) {
  if (const auto* flag = value.get_if<bool>()) return *flag;
  if (const auto* number = value.get_if<std::int64_t>()) return *number;
  if (const auto* number = value.get_if<double>()) return number_to_json(*number);
  if (const auto* text = value.get_if<std::string>()) return *text;
  if (const auto* bytes = value.get_if<Bytes>())
    return {{"bytes", bytes->size()}, {"hash", to_hex(hash_of(*bytes))}};
  if (const auto* tagged = value.get_if<Tagged>()) {
    if (const Value items = unpacked(value); !items.get_if<Tagged>()) return tree_json(items);
    return {{"tag", tagged->tag()}, {"value", tree_json(tagged->value())}};
  }
  if (const auto* tensor = value.get_if<SavedTensor>()) {
    return {{"dtype", name_of(tensor->dtype)},
            {"shape", tensor->shape},
            {"hash", tensor->hash == Hash128{} ? Json() : Json(to_hex(tensor->hash))}};
  }
  if (value.is_none()) return nullptr;
  Json json = value.get_if<Map>() ? Json::object() : Json::array();
  for_each_child(value, [&](const std::string& key, const Value& child) {
    if (json.is_array()) {
      json.push_back(tree_json(child));
    } else {
      json.get_ref<Json::object_t&>().emplace_back(key, tree_json(child));
    }
  });
  return json;
}

Json row_json(const TensorRow& row, bool with_stats) {
  Json json{{"name", row.name}};
  json.update(tree_json(row.tensor));
  json["bytes"] = bytes_in(row);
  json["tied_to"] = row.tied_to.empty() ? Json() : Json(row.tied_to);
  if (!with_stats) return json;
  const TensorStats stats = row.stats.value_or(TensorStats{});
  json.update({{"min", or_null(stats.min)},
               {"max", or_null(stats.max)},
               {"mean", or_null(stats.mean)},
               {"nan_count", row.stats ? Json(stats.nans) : Json()},
               {"inf_count", row.stats ? Json(stats.infinities) : Json()}});
  return json;
}

void print_metadata(const Checkpoint& checkpoint, const Windows& skipped) {
  const CheckpointInfo& info = checkpoint.info();
  const Metadata metadata = info.metadata.value_or(Metadata{});
  Table table({"", ""});
  table.add({"id", info.id});
  const bool is_ours = info.format == CheckpointInfo().format;
  if (!is_ours) table.add({"format", info.format});
  table.add(
      {"position", fmt::format("step {}, epoch {}, batch {}, {} samples", count_text(info, "step", info.step),
                               count_text(info, "epoch", metadata.at.epoch),
                               count_text(info, "batch_index", metadata.at.batch_index),
                               count_text(info, "samples", metadata.at.samples))});
  if (metadata.loss) table.add({"loss", fmt::to_string(*metadata.loss)});
  for (const auto& [name, value] : metadata.metrics)
    table.add({"metric", fmt::format("{} = {}", name, value)});
  table.add({"saved", short_time(metadata.timestamp) + " UTC"});
  if (is_ours) table.add({"kind", fmt::format("{} ({})", name_of(metadata.kind), metadata.reason)});
  if (metadata.micro_batch_size > 0) table.add({"micro-batch", std::to_string(metadata.micro_batch_size)});
  if (!info.parent.empty()) table.add({"parent", info.parent});
  for (const Window& window : skipped)
    table.add({"skipped", fmt::format("{}, after step {}", describe_data(window), window.step)});
  table.add({"status", status_text(info)});
  for (const std::string& note : {info.problem, metadata.suspect}) {
    if (!note.empty()) table.add({"", note});
  }
  table.add({"size", fmt::format("{} on disk, {} in tensors", format_size(info.bytes),
                                 format_size(info.tensor_bytes))});
  for_each_leaf(checkpoint.config(), "", [&](const std::string& path, const Value& leaf) {
    if (!checkpoint.config().is_none()) table.add({"config", fmt::format("{} = {}", path, describe(leaf))});
  });
  table.print();
}

void add_outline(Table& table, const std::string& name, const Value& value, std::size_t depth) {
  constexpr std::size_t most_children = 6;
  std::size_t count = 0;
  std::uint64_t bytes = 0;
  for (const TensorRow& row : tensors_in(value, "")) {
    ++count;
    if (row.tied_to.empty()) bytes += bytes_in(row);
  }
  table.add({std::string(2 * depth, ' ') + name, describe(value), count > 0 ? std::to_string(count) : "",
             count > 0 ? format_size(bytes) : ""});
  const auto* tagged = value.get_if<Tagged>();
  const auto* map = (tagged ? tagged->value() : value).get_if<Map>();
  if (!map || map->size() > most_children || depth > 1) return;
  for (const auto& [key, child] : *map) add_outline(table, to_string(key), child, depth + 1);
}

void print_tensors(const std::vector<TensorRow>& rows, bool with_stats) {
  std::vector<std::string> headings{"TENSOR", "DTYPE", "SHAPE", ">SIZE"};
  if (with_stats) headings.insert(headings.end(), {">MIN", ">MAX", ">MEAN", ">NAN", ">INF"});
  headings.emplace_back("HASH");
  Table table(headings);
  const auto number = [](std::optional<double> it) { return it ? fmt::format("{:.4g}", *it) : "-"; };
  for (const TensorRow& row : rows) {
    std::vector<std::string> cells{row.name, std::string(name_of(row.tensor.dtype)),
                                   fmt::format("[{}]", fmt::join(row.tensor.shape, ", ")),
                                   format_size(bytes_in(row))};
    if (row.stats) {
      cells.insert(cells.end(), {number(row.stats->min), number(row.stats->max), number(row.stats->mean),
                                 std::to_string(row.stats->nans), std::to_string(row.stats->infinities)});
    }
    cells.resize(headings.size() - 1, "-");
    cells.push_back(!row.tied_to.empty()           ? "tied to " + row.tied_to
                    : row.tensor.hash == Hash128{} ? "-"
                                                   : to_hex(row.tensor.hash));
    table.add(std::move(cells));
  }
  table.print();
}

class InspectCommand final : public Command {
 public:
  Help declare(Arguments& arguments) override {
    arguments.run(run_);
    arguments.optional("REF", ref_, ref_help("latest"));
    arguments.flag("--tensors", tensors_, "Also list every tensor with its dtype, shape and size");
    arguments.flag("--stats", stats_,
                   "Also list every tensor with its minimum, maximum, mean and number of NaNs, which reads "
                   "all the data");
    arguments.json(json_);
    return {.name = "inspect",
            .summary = "Show a checkpoint's step, loss, metrics and contents",
            .usage = {"DIR [REF] [OPTIONS]"},
            .examples = {"ckpt inspect runs/gpt", "ckpt inspect runs/gpt 100 --stats",
                         "ckpt inspect runs/gpt/step-00000100 --tensors --json"}};
  }

  Exit run() override {
    const Store store = run_.store();
    const Checkpoint checkpoint = store.open(ref_.value_or("latest"));
    skipped_ = skipped_data(store, checkpoint.info().id);
    const Value state = checkpoint.state();
    std::vector<TensorRow> rows = tensors_in(state, "");
    for (TensorRow& row : rows) {
      if (stats_) row.stats = checkpoint.stats(row.tensor);
    }
    if (json_) {
      print_as_json(checkpoint, state, rows);
    } else {
      print_as_text(checkpoint, rows);
    }
    return checkpoint.info().status == Status::damaged ? Exit::damaged : Exit::done;
  }

 private:
  void print_as_json(const Checkpoint& checkpoint, const Value& state,
                     const std::vector<TensorRow>& rows) const {
    Json json = to_json(checkpoint.info());
    json["skipped"] = Json::array();
    put_windows(json, skipped_);
    json["config"] = tree_json(checkpoint.config());
    json["state"] = tree_json(state);
    if (tensors_ || stats_) {
      Json& tensors = json["tensors"] = Json::array();
      for (const TensorRow& row : rows) tensors.push_back(row_json(row, stats_));
    }
    print_json(json);
  }

  void print_as_text(const Checkpoint& checkpoint, const std::vector<TensorRow>& rows) const {
    print_metadata(checkpoint, skipped_);
    print_line("");
    Table outline({"STATE", "", ">TENSORS", ">SIZE"});
    // A file of weights has every tensor at its top level, so a long list of parts is summed up in one row.
    constexpr std::size_t most_parts = 30;
    if (checkpoint.state().size() > most_parts) add_outline(outline, "", checkpoint.state(), 0);
    for (const auto& [key, value] : checkpoint.state()) {
      if (checkpoint.state().size() <= most_parts) add_outline(outline, to_string(key), value, 0);
    }
    outline.print();
    if (!tensors_ && !stats_) return;
    print_line("");
    print_tensors(rows, stats_);
  }

  RunArguments run_;
  std::optional<std::string> ref_;
  bool tensors_ = false;
  bool stats_ = false;
  bool json_ = false;
  Windows skipped_;
};

}  // namespace

void add_inspect(Commands& commands) { commands.push_back(std::make_unique<InspectCommand>()); }

}  // namespace ckpt::cli
