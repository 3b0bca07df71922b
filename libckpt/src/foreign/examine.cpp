#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "foreign/contents.hpp"
#include "foreign/items.hpp"
#include "foreign/series.hpp"
#include "formats/fail.hpp"
#include "formats/tree/walk.hpp"
#include "store/usual_layout.hpp"

namespace ckpt::internal {
namespace {

void measure(FileSystem& fs, const Path& path, ForeignItem& item, bool is_inside = false) {
  const auto status = fs.status(path);
  if (!status) return;
  if (status->is_symlink && !is_inside) item.kept_because = "a symbolic link";
  if (status->is_symlink && is_inside) item.links.push_back(path.filename());
  if (status->type == FileType::directory && !is_inside) {
    for (const std::string& name : fs.list(path)) {
      if (is_trainer_file(name)) measure(fs, path / name, item, true);
      if (is_trainer_file(name) && is_companion(name)) item.parts.insert(name);
    }
  }
  if (item.modified == Timestamp{}) item.modified = status->modified;
  if (status->type != FileType::regular) return;
  item.modified = std::max(item.modified, status->modified);
  item.info.bytes += status->size;
  if (status->links == 1 && !status->is_symlink) item.unshared_bytes += status->size;
}

// Throws unless the checkpoint has the file that its tool writes last: DONE_N for llm.c, and
// trainer_state.json for Hugging Face's Trainer.
void require_marker(FileSystem& fs, const ForeignItem& item) {
  if (item.layout == Layout::llmc && (!item.names[0].starts_with("DONE_") || item.names.size() < 3))
    fail(ErrorCode::damaged, "it lacks its DONE file, its model or its state");
  if (item.layout == Layout::hugging_face && !item.info.series.empty() &&
      !fs.status(item.info.path / trainer_state_name))
    fail(ErrorCode::damaged, "it has no {}", trainer_state_name);
}

void read_trainer_state(const Value& config, ForeignItem& item) {
  if (item.layout != Layout::hugging_face || config.is_none()) return;
  const Map& facts = config.as<Map>();
  if (const auto* best = facts.at("best").get_if<std::string>())
    item.best.push_back((Path(*best) / "").parent_path().filename());
  if (const auto* steps = facts.at("max_steps").get_if<std::int64_t>()) item.planned_steps = *steps;
  for (const auto& [name, value] : facts.at("metrics").as<Map>())
    item.info.metadata->metrics[to_string(name)] = value.as<double>();
}

// Lightning's ModelCheckpoint stores its score and the path of its best checkpoint among the states of the
// callbacks.
void read_lightning_scores(Contents& contents, ForeignItem& item) {
  const Value* callbacks = contents.state().find("callbacks");
  if (!callbacks || !entries_in(*callbacks)) return;
  for (const auto& [name, callback] : *entries_in(*callbacks)) {
    const auto text_at = [&, state = entries_in(callback)](const char* key) {
      return state && state->find(key) ? state->at(key).get_if<std::string>() : nullptr;
    };
    if (!text_at("monitor") || !text_at("best_model_path")) continue;
    item.best.push_back(Path(*text_at("best_model_path")).filename());
    const Value* score = entries_in(callback)->find("current_score");
    // The score belongs to this file only if this callback wrote the file, and so lists it in best_k_models.
    const Value* ranked = entries_in(callback)->find("best_k_models");
    const auto is_this_file = [&](const Map::Entry& it) {
      return Path(to_string(it.first)).filename() == item.names[0];
    };
    if (!score || !ranked || !entries_in(*ranked) || std::ranges::none_of(*entries_in(*ranked), is_this_file))
      continue;
    if (const auto number = number_in(*score, contents))
      item.info.metadata->metrics[*text_at("monitor")] = *number;
  }
}

}  // namespace

ForeignFile open_files_of(FileSystem& fs, const ForeignItem& item) {
  if (item.layout == Layout::hugging_face) return open_model_folder(fs, item.info.path);
  if (item.layout == Layout::file) return open_foreign_file(fs, item.info.path);
  std::vector<Path> files{item.info.path};
  for (const std::string& name : item.names) {
    if (name.starts_with("state_")) files.push_back(item.folder / name);
  }
  return open_llmc_files(fs, files);
}

bool has_changed(FileSystem& fs, const ForeignItem& item) {
  ForeignItem current;
  for (const std::string& name : item.names) measure(fs, item.folder / name, current);
  return current.modified != item.modified || current.info.bytes != item.info.bytes;
}

void examine(FileSystem& fs, ForeignItem& item, const std::optional<SeriesName>& named) {
  CheckpointInfo& info = item.info;
  Metadata& metadata = info.metadata.emplace();
  std::set<std::string> known;
  info.format = "unknown";
  try {
    for (const std::string& name : item.names) measure(fs, item.folder / name, item);
    require_marker(fs, item);
    const auto contents = contents_of(open_files_of(fs, item), info);
    UsualLayout layout = usual_layout(*contents);
    info.format = contents->info.format;
    info.tensor_bytes = tensor_bytes_in(contents->state());
    metadata = std::move(layout.metadata);
    known = std::move(layout.known);
    if (known.contains("step")) item.stated_step = metadata.at.step;
    if (known.contains("epoch")) item.stated_epoch = metadata.at.epoch;
    if (layout.state.find("optimizer")) item.parts.insert("an optimizer");
    read_trainer_state(contents->config(), item);
    read_lightning_scores(*contents, item);
  } catch (const Error& error) {
    item.problem_code = error.code() == ErrorCode::mismatch ? ErrorCode::damaged : error.code();
    info.status = item.problem_code == ErrorCode::damaged ? Status::incomplete : Status::unreadable;
    info.problem = error.what();
  }
  if (named) {
    item.place = {named->epoch.value_or(0), named->step};
    item.has_bare_number = named->has_bare_number;
    item.has_ambiguous_word = named->has_ambiguous_word;
    item.sure_count = named->sure_count;
    metadata.at.step = named->step;
    known.insert("step");
    if (named->epoch && known.insert("epoch").second) metadata.at.epoch = *named->epoch;
    metadata.metrics.insert(named->metrics.begin(), named->metrics.end());
  }
  info.step = metadata.at.step;
  metadata.timestamp = item.modified;
  metadata.finite = std::isfinite(metadata.loss.value_or(0));
  for (const char* field : {"step", "epoch", "batch_index", "samples"}) {
    if (!known.contains(field)) info.unknown.emplace_back(field);
  }
}

}  // namespace ckpt::internal
