#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/names.hpp"
#include "foreign/contents.hpp"
#include "foreign/folders.hpp"
#include "foreign/items.hpp"
#include "foreign/pattern.hpp"
#include "foreign/series.hpp"
#include "formats/fail.hpp"
#include "formats/tree/walk.hpp"
#include "store/usual_layout.hpp"

namespace ckpt::internal {
namespace {

bool is_directory_at(FileSystem& fs, const Path& path) {
  const auto status = fs.status(path);
  return status && status->type == FileType::directory;
}

void measure_file(FileSystem& fs, const std::string& path, bool is_inside, ForeignItem& item) {
  const auto status = fs.status(item.folder / path);
  if (!status) return;
  if (status->is_symlink && is_inside) item.links.push_back(path);
  if (status->type != FileType::regular) return;
  item.modified = std::max(item.modified, status->modified);
  item.info.bytes += status->size;
  if (status->links == 1 && !status->is_symlink) item.unshared_bytes += status->size;
}

// Replaces the checkpoint's own step and epoch, and any score or time, with #.
std::string without_progress(std::string_view path, const Place& place) {
  std::string shape;
  while (!path.empty()) {
    const std::string_view start = path;
    const std::optional<std::int64_t> number = take_count(path);
    std::string_view fraction = path.substr(path.starts_with('.') ? 1 : path.size());
    const bool is_score = number && take_count(fraction);
    if (is_score) path = fraction;
    if (!number) path.remove_prefix(1);
    const bool is_time = number > 99'999 && start[0] != '0';
    const bool is_progress =
        is_score || is_time || number == place.second || (place.first > 0 && number == place.first);
    shape += is_progress ? "#" : start.substr(0, start.size() - path.size());
  }
  return shape;
}

// Returns a name for the file that is the same in every checkpoint, so that checkpoints can be compared for
// missing files. Returns nothing if a resume does not need the file, or if a marker proves it is there.
std::optional<std::string> part_for(const ForeignItem& item, const std::string& path) {
  if (item.folder_layout == &trainer_layout())
    return is_companion(path) && !path.ends_with(".distcp") ? std::optional(path.substr(path.rfind('/') + 1))
                                                            : std::nullopt;
  if (item.folder_layout == &unknown_layout()) return without_progress(path, item.place);
  return path.ends_with(".distcp") ? std::nullopt : std::optional(path);
}

void measure_folder(FileSystem& fs, const Path& name, std::optional<std::int64_t> rank, ForeignItem& item) {
  const FolderListing listing = list_folder(fs, item.folder / name, *item.folder_layout);
  std::vector<std::string> files;
  for (const std::string& path : listing.files) {
    measure_file(fs, files.emplace_back(name / path), true, item);
    if (const auto part = part_for(item, path))
      item.parts.insert(rank ? fmt::format("rank {}'s {}", *rank, *part) : *part);
    const Path file = Path(path).filename();
    if (file == policy_name || file == writer_lock_name || file == rollback_record_name)
      item.keep("it holds a run of its own");
  }
  item.files.insert(item.files.begin(), files.begin(), files.end());
  for (const std::string& path : listing.subfolders) item.subfolders.push_back(name / path);
  item.subfolders.push_back(name);
}

// Finds the checkpoint's files, their size and their newest change.
void measure(FileSystem& fs, ForeignItem& item) {
  for (std::size_t position = 0; position < item.names.size(); ++position) {
    const std::string& name = item.names[position];
    const auto status = fs.status(item.folder / name);
    if (!status) continue;
    if (status->is_symlink) item.kept_because = "a symbolic link";
    if (item.modified == Timestamp{}) item.modified = status->modified;
    if (status->type == FileType::directory && item.folder_layout) {
      measure_folder(fs, name, item.ranks[position], item);
    } else {
      measure_file(fs, item.files.emplace_back(name), false, item);
    }
  }
}

void require_marker(FileSystem& fs, const ForeignItem& item) {
  if (item.is_llmc() && (!item.names[0].starts_with("DONE_") || item.names.size() < 3))
    fail(ErrorCode::damaged, "it lacks its DONE file, its model or its state");
  const FolderLayout* layout = item.folder_layout;
  // What save_pretrained() has written can be read without the Trainer's state.
  if (!layout || layout->markers.empty() || (layout == &trainer_layout() && item.info.series.empty())) return;
  const std::string first = item.files.empty() ? "" : item.files[0];
  if (is_marker_of(*layout, first.substr(first.find('/') + 1))) return;
  if (fs.status(item.info.path / "__0.metadata"))
    fail(ErrorCode::unsupported, "it was saved with use_collectives=False, so no file describes all of it");
  fail(ErrorCode::damaged, "it has no {}", layout->markers[0]);
}

void read_trainer_state(const Value& config, ForeignItem& item) {
  if (!item.is_folder() || config.is_none()) return;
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

// Many trainers nest their optimizer, or give it a name that an import does not know.
bool has_optimizer_tensors(const Map& state) {
  bool found = false;
  for_each_leaf(state, ".", [&](const std::string& path, const Value& leaf) {
    if (found || !leaf.get_if<SavedTensor>()) return;
    for (const char* sign : {"optim", ".opt.", ".exp_avg", ".momentum_buffer"})
      found |= path.find(sign) != std::string::npos;
  });
  return found;
}

// Where a tool has a series of steps beside one of epochs, an epoch's own checkpoint follows those of its
// steps.
Place place_of(const SeriesName& named) {
  const bool ends_epoch =
      named.layout && !named.layout->copy.empty() && named.series.find("{step}") == std::string::npos;
  return {named.epoch.value_or(0), ends_epoch ? std::numeric_limits<std::int64_t>::max() : named.step};
}

}  // namespace

ForeignFile open_files_of(FileSystem& fs, const ForeignItem& item) {
  const FilePool pool(fs);
  if (item.is_llmc()) {
    std::vector<Path> files{item.info.path};
    for (const std::string& name : item.names) {
      if (name.starts_with("state_")) files.push_back(item.folder / name);
    }
    return open_llmc_files(pool, files);
  }
  const auto open = [&](const std::string& name) {
    const Path path = item.folder / name;
    if (item.folder_layout && is_directory_at(fs, path)) return open_folder(fs, path, *item.folder_layout);
    return item.names.size() == 1 ? open_foreign_file(pool, path) : open_named(pool, path, open_foreign_file);
  };
  // The first entry is the checkpoint's state. Those of other ranks become parts of it, and the rest are
  // checked.
  ForeignFile whole = open(item.names[0]);
  Map root = state_in(whole.root);
  for (std::size_t next = 1; next < item.names.size(); ++next) {
    const Value state = whole.absorb(open(item.names[next]));
    if (const auto rank = item.ranks[next]) root.set(fmt::format("rank_{}", *rank), state);
  }
  if (item.names.size() > 1) whole.root = std::move(root);
  return whole;
}

bool has_changed(FileSystem& fs, const ForeignItem& item) {
  ForeignItem current{
      .folder_layout = item.folder_layout, .folder = item.folder, .names = item.names, .ranks = item.ranks};
  measure(fs, current);
  return current.modified != item.modified || current.info.bytes != item.info.bytes;
}

void examine(FileSystem& fs, ForeignItem& item, const std::optional<SeriesName>& named) {
  CheckpointInfo& info = item.info;
  Metadata& metadata = info.metadata.emplace();
  std::set<std::string> known;
  info.format = "unknown";
  if (named) item.place = place_of(*named);
  try {
    measure(fs, item);
    require_marker(fs, item);
    const auto contents = contents_of(open_files_of(fs, item), info);
    UsualLayout layout = usual_layout(*contents);
    info.format = contents->info.format;
    info.tensor_bytes = tensor_bytes_in(contents->state());
    metadata = std::move(layout.metadata);
    known = std::move(layout.known);
    if (known.contains("step")) item.stated_step = metadata.at.step;
    if (known.contains("epoch")) item.stated_epoch = metadata.at.epoch;
    if (layout.state.find("optimizer") || has_optimizer_tensors(contents->state()))
      item.parts.insert(optimizer_part);
    read_trainer_state(contents->config(), item);
    read_lightning_scores(*contents, item);
  } catch (const Error& error) {
    item.problem_code = error.code() == ErrorCode::mismatch ? ErrorCode::damaged : error.code();
    info.status = item.problem_code == ErrorCode::damaged ? Status::incomplete : Status::unreadable;
    info.problem = error.what();
  }
  if (named) {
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
