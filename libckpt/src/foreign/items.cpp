#include "foreign/items.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "convert/usual_layout.hpp"
#include "foreign/contents.hpp"
#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "formats/native/sealed_json.hpp"
#include "formats/native/wire.hpp"
#include "formats/text/time.hpp"
#include "formats/tree/walk.hpp"

namespace ckpt::internal {
namespace {

constexpr std::string_view aside_format = "libckpt rollback";

void measure(FileSystem& fs, const Path& path, ForeignItem& item, bool is_inside = false) {
  const auto status = fs.status(path);
  if (!status) return;
  if (status->is_symlink && !is_inside) item.kept_because = "a symbolic link";
  if (status->type == FileType::directory && !is_inside) {
    for (const std::string& name : fs.list(path)) {
      if (is_trainer_file(name)) measure(fs, path / name, item, true);
    }
  }
  if (item.modified == Timestamp{}) item.modified = status->modified;
  if (status->type != FileType::regular) return;
  item.modified = std::max(item.modified, status->modified);
  item.info.bytes += status->size;
  if (status->links == 1 && !status->is_symlink) item.unshared_bytes += status->size;
}

ForeignFile open_files_of(FileSystem& fs, const ForeignItem& item) {
  if (item.layout == Layout::hugging_face) return open_model_folder(fs, item.info.path);
  if (item.layout == Layout::file) return open_foreign_file(fs, item.info.path);
  std::vector<Path> files{item.info.path};
  for (const std::string& name : item.names) {
    if (name.starts_with("state_")) files.push_back(item.folder / name);
  }
  return open_llmc_files(fs, files);
}

// Both tools write these last.
void require_marker(FileSystem& fs, const ForeignItem& item) {
  if (item.layout == Layout::llmc && (!item.names[0].starts_with("DONE_") || item.names.size() < 3))
    fail(ErrorCode::damaged, "it lacks its DONE file, its model or its state");
  if (item.layout == Layout::hugging_face && !item.info.series.empty() &&
      !fs.status(item.info.path / trainer_state_name))
    fail(ErrorCode::damaged, "it has no {}", trainer_state_name);
}

void take_trainer_facts(const Value& config, ForeignItem& item) {
  if (item.layout != Layout::hugging_face || config.is_none()) return;
  const Map& facts = config.as<Map>();
  if (const auto* best = facts.at("best").get_if<std::string>())
    item.best = (Path(*best) / "").parent_path().filename();
  for (const auto& [name, value] : facts.at("metrics").as<Map>())
    item.info.metadata->metrics[to_string(name)] = value.as<double>();
}

// ModelCheckpoint keeps its score and its choice among the states of the callbacks.
void take_lightnings_facts(Contents& contents, ForeignItem& item) {
  const Value* callbacks = contents.state().find("callbacks");
  for (const auto& [name, callback] : callbacks&& entries_in(*callbacks) ? *entries_in(*callbacks) : Map{}) {
    const auto text_at = [&, state = entries_in(callback)](const char* key) {
      return state && state->find(key) ? state->at(key).get_if<std::string>() : nullptr;
    };
    if (!text_at("monitor") || !text_at("best_model_path")) continue;
    item.best = Path(*text_at("best_model_path")).filename();
    const Value* score = entries_in(callback)->find("current_score");
    // It is this file's own score only if this callback has written it.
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

// Parses its files, and reads no tensor but a loss. What is cut short may still be being written.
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
    item.has_optimizer = layout.state.find("optimizer") != nullptr;
    take_trainer_facts(contents->config(), item);
    take_lightnings_facts(*contents, item);
  } catch (const Error& error) {
    item.problem_code = error.code() == ErrorCode::mismatch ? ErrorCode::damaged : error.code();
    info.status = item.problem_code == ErrorCode::damaged ? Status::incomplete : Status::unreadable;
    info.problem = error.what();
  }
  if (named) {
    item.place = {named->epoch.value_or(0), named->step};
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

ForeignItem unexamined_item(const Path& root, const Path& folder, const std::string& name) {
  ForeignItem item{.folder = folder, .names = {name}};
  item.info.path = folder / name;
  item.info.id = item.info.path.lexically_relative(root);
  item.info.live = folder == root;
  return item;
}

// Only those with `only` among their names, if that is given.
std::vector<ForeignItem> scan_folder(const ForeignRun& run, const Path& folder,
                                     const std::string& only = "") {
  FileSystem& fs = *run.context.fs;
  std::vector<std::string> names = fs.list(folder);
  std::ranges::sort(names);  // which puts DONE before model and state
  std::map<std::tuple<std::string, std::int64_t, std::int64_t, std::string>,
           std::pair<ForeignItem, SeriesName>>
      found;
  for (const std::string& name : names) {
    const auto named = run.recognize(name);
    const auto status = named ? fs.status(folder / name) : std::nullopt;
    if (!status ||
        status->type != (named->layout == Layout::hugging_face ? FileType::directory : FileType::regular))
      continue;
    const std::string main_name =
        named->layout == Layout::llmc ? fmt::format("model_{:08}.bin", named->step) : name;
    const auto [place, is_new] =
        found.try_emplace({named->series, named->epoch.value_or(0), named->step, main_name},
                          unexamined_item(run.context.directory, folder, main_name), *named);
    ForeignItem& item = place->second.first;
    if (is_new) item.names.clear();
    item.names.push_back(name);
    item.layout = named->layout;
    item.info.series = named->series;
  }
  std::vector<ForeignItem> items;
  for (auto& [key, entry] : found) {
    ForeignItem& item = entry.first;
    if (!only.empty() && std::ranges::count(item.names, only) == 0) continue;
    examine(fs, item, entry.second);
    items.push_back(std::move(item));
  }
  return items;
}

// A link that a rollback has left dangling still counts, by the name in it.
void keep_link_targets(const Context& context, std::vector<ForeignItem>& items) {
  std::error_code ignored;
  const Path root = std::filesystem::canonical(context.directory, ignored);
  std::map<std::string, std::string> links;
  for (const std::string& name : context.fs->list(context.directory)) {
    const Path target = std::filesystem::read_symlink(context.directory / name, ignored);
    const Path inside =
        target.empty() ? Path()
                       : std::filesystem::weakly_canonical(root / target, ignored).lexically_relative(root);
    if (!inside.empty()) links[*inside.begin()] = name;
  }
  for (ForeignItem& item : items) {
    for (const std::string& name : item.names) {
      if (links.contains(name)) item.kept_because = links[name] + " links to it";
    }
  }
}

void keep_trainers_best(std::vector<ForeignItem>& items) {
  std::map<Path, std::string> best;  // as the newest in each folder has it
  for (const ForeignItem& item : items) {
    if (!item.best.empty()) best[item.folder] = item.best;
  }
  for (ForeignItem& item : items) {
    const auto is_named = [&](const auto& it) { return it.second == item.names[0]; };
    item.is_trainers_best = best.contains(item.folder) && best[item.folder] == item.names[0];
    if (item.info.live && std::ranges::any_of(best, is_named))
      item.kept_because = "its trainer names it as the best";
  }
}

Aside parse_aside(const Path& folder, std::string_view text) {
  Aside aside{folder};
  unseal(text, aside_format, [&](const Json& json) {
    aside = {folder,
             timestamp_from_json(json.at("time")),
             json.at("series"),
             json.at("pattern"),
             {count_from_json(json.at("epoch")), count_from_json(json.at("step"))},
             json.at("names"),
             json.at("undo"),
             json.at("coming_back")};
  });
  if (!std::ranges::all_of(aside.names, is_plain_name)) fail(ErrorCode::damaged, "it names a file elsewhere");
  return aside;
}

}  // namespace

std::optional<SeriesName> ForeignRun::recognize(std::string_view name) const {
  return pattern.empty() ? recognize_name(name) : match_pattern(name, pattern);
}

std::vector<ForeignItem> ForeignRun::items() const {
  std::vector<ForeignItem> items = scan_folder(*this, context.directory);
  for (const Aside& aside : asides()) {
    std::vector<ForeignItem> moved =
        scan_folder(aside.pattern.empty() ? *this : ForeignRun{context, aside.pattern}, aside.folder);
    for (const std::string& name : aside.names) {
      const auto status =
          is_latest_of(name, aside.series) ? context.fs->status(aside.folder / name) : std::nullopt;
      if (!status || status->is_symlink) continue;
      ForeignItem& latest = moved.emplace_back(unexamined_item(context.directory, aside.folder, name));
      latest.info.series = aside.series;
      examine(*context.fs, latest, std::nullopt);
    }
    for (ForeignItem& item : moved) items.push_back(std::move(item)), items.back().abandoned_at = aside.time;
  }
  keep_link_targets(context, items);
  keep_trainers_best(items);
  for (ForeignItem& item : items) item.info.pinned = !item.kept_because.empty();
  return items;
}

ForeignItem ForeignRun::item_named(const std::string& name) const {
  std::vector<ForeignItem> found =
      recognize(name) ? scan_folder(*this, context.directory, name) : std::vector<ForeignItem>();
  const bool is_whole = !found.empty() && found[0].info.status == Status::ok;
  if (is_whole || (!found.empty() && found[0].layout == Layout::file)) return std::move(found[0]);
  // What is there of an unfinished one can still be read by itself.
  ForeignItem item = unexamined_item(context.directory, context.directory, name);
  const auto status = context.fs->status(item.info.path);
  if (status && status->type == FileType::directory) item.layout = Layout::hugging_face;
  examine(*context.fs, item, recognize(name));
  return item;
}

std::vector<Aside> ForeignRun::asides() const {
  const Path root = context.directory / asides_name;
  const auto is_real_folder = [&](const Path& path) {
    const auto status = context.fs->status(path);
    return status && status->type == FileType::directory && !status->is_symlink;
  };
  std::vector<Aside> found;
  for (const std::string& name : is_real_folder(root) ? context.fs->list(root) : std::vector<std::string>()) {
    const Path record = root / name / aside_record_name;
    if (const auto text =
            is_real_folder(root / name) ? read_file(*context.fs, record, limits::json_bytes) : std::nullopt)
      found.push_back(with_context(record.native(), [&] { return parse_aside(root / name, *text); }));
  }
  std::ranges::sort(found, {}, &Aside::folder);
  return found;
}

void ForeignRun::store(const Aside& aside) const {
  create_directories(*context.fs, aside.folder);
  replace_file(*context.fs, aside.folder / aside_record_name,
               seal(aside_format, {{"time", format_timestamp(aside.time)},
                                   {"series", aside.series},
                                   {"pattern", aside.pattern},
                                   {"epoch", aside.place.first},
                                   {"step", aside.place.second},
                                   {"names", aside.names},
                                   {"undo", aside.is_undo},
                                   {"coming_back", aside.is_coming_back}}));
}

std::shared_ptr<Contents> ForeignRun::open(const ForeignItem& item) const {
  if (item.info.status != Status::ok) fail(item.problem_code, "{}: {}", item.info.id, item.info.problem);
  ForeignFile file = with_context(item.info.id, [&] { return open_files_of(*context.fs, item); });
  for (const std::string& warning : file.warnings) context.log.warn("{}: {}", item.info.id, warning);
  if (item.layout == Layout::hugging_face) file.config = {};
  return contents_of(std::move(file), item.info);
}

CheckpointInfo ForeignRun::verify(const ForeignItem& item) const {
  CheckpointInfo info = item.info;
  if (info.status != Status::ok) return info;
  try {
    const auto contents = open(item);
    contents->check([](std::uint64_t) {});
    // With no checksums, all that can be shown is that the disk gives every byte.
    Bytes buffer;
    for_each_leaf(contents->bytes_to_check() < info.tensor_bytes ? contents->state() : Map{}, "",
                  [&](const std::string& /*path*/, const Value& leaf) {
                    if (const auto* tensor = leaf.get_if<SavedTensor>())
                      stream_tensor(*tensor, std::bind_front(&Contents::read, contents), buffer,
                                    [](ByteSpan) {});
                  });
  } catch (const Error& error) {
    info.status = error.code() == ErrorCode::damaged ? Status::damaged : Status::unreadable;
    info.problem = error.what();
  }
  return info;
}

bool has_foreign_names(FileSystem& fs, const Path& folder) {
  return std::ranges::any_of(fs.list(folder),
                             [](const std::string& name) { return recognize_name(name).has_value(); });
}

}  // namespace ckpt::internal
