#include "store/backend.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "foreign/contents.hpp"
#include "foreign/items.hpp"
#include "formats/fail.hpp"
#include "formats/native/manifest.hpp"
#include "formats/native/wire.hpp"
#include "formats/text/units.hpp"
#include "retention/decide.hpp"
#include "store/names.hpp"
#include "store/policy_file.hpp"
#include "store/refs.hpp"

namespace ckpt::internal {
namespace {

class ForeignBackend final : public Backend {
 public:
  ForeignBackend(Context located, std::string pattern)
      : Backend(std::move(located)), run_{context, std::move(pattern)} {}

  std::vector<CheckpointInfo> list(bool all) const override {
    if (!context.only.empty()) return {find("latest")};
    std::vector<CheckpointInfo> infos;
    for (ForeignItem& item : run_.items()) {
      if (all || (item.info.live && item.info.status != Status::incomplete))
        infos.push_back(std::move(item.info));
    }
    return infos;
  }

  CheckpointInfo find(std::string_view ref) const override { return run_.resolve(ref).info; }
  Checkpoint open(std::string_view ref) const override {
    return Contents::held(run_.open(run_.resolve(ref)));
  }

  RunStatus status() const override {
    RunStatus status;
    for (const CheckpointInfo& info : list(false)) {
      if (info.status == Status::ok)
        status.last_progress = std::max(status.last_progress.value_or(Timestamp{}), info.metadata->timestamp);
    }
    return status;
  }

  std::vector<CheckpointInfo> verify(std::optional<std::string_view> ref) const override {
    const bool is_one = ref || !context.only.empty();
    std::vector<CheckpointInfo> infos;
    for (const ForeignItem& item :
         is_one ? std::vector{run_.resolve(ref.value_or("latest"))} : run_.items()) {
      CheckpointInfo& info = infos.emplace_back(run_.verify(item));
      // Nobody asks after one that is being written, and nobody is writing one that has been still for long.
      if (info.status == Status::incomplete &&
          (is_one || (info.bytes > 0 && !may_be_written(item, context.now()))))
        info.status = Status::damaged;
    }
    return infos;
  }

  PruneReport prune(const PruneOptions& options) const override { return prune_foreign(run_, options); }
  RollbackReport rollback(std::string_view ref, bool dry_run) const override {
    return rollback_foreign(run_, ref, dry_run);
  }
  RollbackReport undo_rollback(bool dry_run) const override { return undo_foreign_rollback(run_, dry_run); }

  CheckpointInfo set_pinned(std::string_view /*ref*/, bool /*pinned*/) const override {
    fail(ErrorCode::unsupported,
         "another tool's checkpoint can't be pinned; a symbolic link to it, in the same folder, keeps it");
  }

  CheckpointInfo record(std::string_view /*ref*/, const Metrics& /*metrics*/) const override {
    fail(ErrorCode::unsupported, "metrics can't be recorded on another tool's checkpoint; import it first");
  }

  // The tool may have a file of that name.
  bool keeps_events() const override { return false; }

 private:
  ForeignRun run_;
};

// A folder's file, such as its manifest, is ours if the folder is.
bool is_ours(FileSystem& fs, const Path& folder) {
  for (const std::string_view name : {state_name, writer_name, origin_name, manifest_name}) {
    const auto status = fs.status(folder / name);
    if (!status || status->type != FileType::regular) continue;
    try {
      const Source file = open_source(fs, folder / name);
      if (file->text(0, std::min<std::uint64_t>(file->size(), 64)).find("\"libckpt ") != std::string::npos)
        return true;
    } catch (const Error&) {
      return true;  // and it is reported as such
    }
  }
  return false;
}

bool is_foreign_run(FileSystem& fs, const Path& folder, const std::string& pattern) {
  if (pattern.empty()) return has_foreign_names(fs, folder) || fs.status(folder / asides_name);
  for (const std::string& name : fs.list(folder)) {
    const auto status = match_pattern(name, pattern) ? fs.status(folder / name) : std::nullopt;
    if (status && status->type == FileType::regular) return true;
  }
  fail(ErrorCode::not_found, "no file in {} matches the pattern '{}'", folder.native(), pattern);
}

ForeignItem only_one(std::vector<ForeignItem> found, const Context& context, std::string_view ref) {
  if (found.empty())
    fail(ErrorCode::not_found, "{} has no checkpoint '{}'; give a step, an id, latest or best",
         context.directory.native(), ref);
  std::vector<std::string> ids;
  ids.reserve(found.size());
  for (const ForeignItem& item : found) ids.push_back(item.info.id);
  if (ids.size() > 1)
    fail(ErrorCode::invalid_argument, "'{}' could be {}; give one of these, or --pattern", ref,
         fmt::join(ids, " or "));
  return std::move(found[0]);
}

}  // namespace

std::optional<double> score_of(const CheckpointInfo& info, const Retention& policy) {
  const auto found = info.metadata->metrics.find(best_metric(policy));
  if (found != info.metadata->metrics.end()) return found->second;
  return best_metric(policy) == "loss" ? info.metadata->loss : std::nullopt;
}

ForeignItem ForeignRun::resolve(std::string_view ref) const {
  std::string_view name = trim(ref);
  while (name.ends_with('/')) name.remove_suffix(1);
  const std::string word = lowercase(name);
  if (word == "latest" && !context.only.empty()) return item_named(context.only);
  const Retention policy = word == "best" ? read_policy(context) : Retention{};
  const auto rank_of = [&](const ForeignItem& item) {
    const double score = score_of(item.info, policy).value_or(std::nan(""));
    if (!policy.best_metric && item.is_trainers_best) return -HUGE_VAL;
    return policy.best_mode == BestMode::max ? -score : score;
  };
  std::vector<ForeignItem> found;
  for (ForeignItem& item : items()) {
    std::error_code ignored;
    if (item.info.id == name || std::filesystem::equivalent(item.info.path, Path(name), ignored))
      return std::move(item);
    const bool is_same_series = !found.empty() && found.back().info.series == item.info.series;
    const bool is_good = item.info.status == Status::ok;
    const bool is_better =
        is_good && !std::isnan(rank_of(item)) && (!is_same_series || rank_of(item) < rank_of(found.back()));
    if (!item.info.live || !(word == "latest" ? is_good
                             : word == "best" ? is_better
                                              : step_in_ref(word) == item.info.step))
      continue;
    if (is_same_series && (word == "latest" || word == "best")) found.pop_back();
    found.push_back(std::move(item));
  }
  if (found.empty() && is_plain_name(name) && context.fs->status(context.directory / name))
    return item_named(std::string(name));
  return only_one(std::move(found), context, ref);
}

std::shared_ptr<Backend> foreign_backend(Context context, const std::string& pattern) {
  if (!pattern.empty()) match_pattern("", pattern);
  FileSystem& fs = *context.fs;
  const Path path = context.directory = normalized(context.directory);
  const auto status = fs.status(path);
  if (!status || status->type == FileType::other) return nullptr;
  const bool is_file = status->type == FileType::regular;
  const Path folder = path.parent_path();
  if (is_file && is_checkpoint_file(path.filename().native()) &&
      (is_ours(fs, folder) || step_in_name(folder.filename().native())))
    return nullptr;
  if (!is_file && pattern.empty() && is_ours(fs, path)) return nullptr;
  const bool is_run = !is_file && is_foreign_run(fs, path, pattern);
  if (!is_run && !is_file && !is_model_folder(fs, path)) return nullptr;
  if (!is_run) {
    context.directory = folder;
    context.only = path.filename();
  }
  return std::make_shared<ForeignBackend>(std::move(context), pattern);
}

}  // namespace ckpt::internal
