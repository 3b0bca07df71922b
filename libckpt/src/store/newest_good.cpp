#include "store/newest_good.hpp"

#include <algorithm>
#include <optional>
#include <string_view>
#include <vector>

#include "formats/fail.hpp"
#include "store/resolve.hpp"
#include "store/verify.hpp"

namespace ckpt::internal {
namespace {

std::string health_problem(const Metadata& metadata) {
  if (!metadata.finite) return "holds NaN, or its loss is not finite";
  return metadata.suspect.empty() ? "" : "is marked suspect: " + metadata.suspect;
}

// Returns the names newest first, and warns of newer folders that can't be resumed from.
std::vector<std::string> names_to_try(const Catalog& catalog, const Log& log) {
  const std::string& only = catalog.context().only;
  if (!only.empty()) return {only};
  std::vector<std::string> names;
  const Item* latest = catalog.latest();
  for (const Item& item : catalog.items()) {
    // A mid-step checkpoint is tried after the one of the same step that holds the trained weights.
    const bool is_twin = item.live && !names.empty() && trained_twin(catalog, item).name() == names.front();
    if (item.live) names.insert(names.begin() + (is_twin ? 1 : 0), item.name());
    if (item.live || item.abandoned_at || (latest && item.entry.step < latest->entry.step)) continue;
    log.warn("passing over {}: {}", item.name(),
             item.entry.is_committed() ? "it was copied in from elsewhere" : "it is incomplete");
  }
  return names;
}

// Only a checkpoint that all ranks saved between two steps resumes exactly, so the others are tried last.
void prefer_resume_points(const Catalog& catalog, const Log& log, std::vector<std::string>& names) {
  const auto has_all = [&](const std::string& name) {
    const Item* item = catalog.named(name);
    return !item || !item->metadata() || is_resume_point(*item->metadata());
  };
  const std::string newest = names.front();
  std::ranges::stable_partition(names, has_all);
  if (names.front() == newest) return;
  const Item& passed = *catalog.named(newest);
  if (!passed.metadata()->mid_step) {
    log.warn("passing over {}, which rank 0 saved alone, without the other ranks' state", newest);
  } else if (passed.entry.step != catalog.named(names.front())->entry.step) {
    log.warn(
        "passing over {}, which was saved in the middle of a step or with other weights swapped in; the run "
        "repeats the steps since the checkpoint before it",
        newest);
  }
}

// Recorded damage may have been found in a copy that was under way. The store's writer reads such a
// checkpoint in full, and takes it off the record if it is whole. Others just try it, since all that they
// read is checked.
bool is_still_damaged(Catalog& catalog, const std::string& name, bool is_writer) {
  const Item& item = *catalog.named(name);
  if (item.status != Status::damaged || item.entry.status != Status::ok)
    return item.status == Status::damaged;
  if (!is_writer) return false;
  if (verify_item(catalog, item).status != Status::ok) return true;
  record_damage(catalog, name, "");
  return false;
}

// Whether a folder without a manifest is known not to be a checkpoint whose other files are still to come.
bool holds_no_work(const Item& item) {
  const Entry& entry = item.entry;
  if (item.leftover || (!entry.has_data && (item.unfinished || !entry.origin))) return true;
  // Release 0.1.0 wrote no markers. This is what it left if it died in a run's first save.
  return item.ours && entry.origin && !entry.origin->kind && entry.origin->parent.empty();
}

// Throws if the store holds any saved data, because a run may start from zero only when it has nothing to
// lose.
void refuse_to_start_over(const Catalog& catalog) {
  for (const Item& item : catalog.items()) {
    if (!item.entry.is_committed() && holds_no_work(item)) continue;
    std::string_view why = "has no manifest; is a copy still under way?";
    if (item.entry.is_committed())
      why = item.ours ? "was rolled back; roll back to it by its id"
                      : "is one of several copies from different runs; keep those of one run";
    fail(item.entry.is_committed() ? ErrorCode::invalid_state : ErrorCode::damaged,
         "{} has no checkpoint to resume from: {} {}", catalog.context().directory.native(), item.name(),
         why);
  }
}

// Going on from an older checkpoint would lose the work that is only in the mirror.
void refuse_if_newer_elsewhere(const Catalog& catalog, std::int64_t sequence) {
  const std::vector<MirroredCheckpoint> elsewhere = catalog.live_elsewhere();
  const auto newer = std::find_if(elsewhere.rbegin(), elsewhere.rend(), [&](const MirroredCheckpoint& it) {
    return it.can_resume && it.sequence > sequence;
  });
  if (newer == elsewhere.rend()) return;
  fail(ErrorCode::io,
       "{} is not in {}, and going on without it would lose work; resume with its mirror, {}, when that can "
       "be read",
       newer->id, catalog.context().directory.native(), catalog.mirror().value_or(MirrorRecord{}).address);
}

// Why a checkpoint was not used. Both fields are empty if it was.
struct Rejection {
  std::string damage{};
  std::string health{};
};

Rejection try_to_use(Catalog& catalog, const std::string& name, const SearchOptions& search,
                     const std::function<void(OpenCheckpoint&)>& use) {
  const bool is_damaged = is_still_damaged(catalog, name, search.is_writer);
  const Item* item = catalog.named(name);
  if (is_damaged) return {.damage = catalog.problem_of(*item)};
  if (item->entry.status == Status::ok && !search.accept_unhealthy) {
    if (std::string problem = health_problem(*item->metadata()); !problem.empty())
      return {.health = std::move(problem)};
  }
  if (search.is_writer) refuse_if_newer_elsewhere(catalog, item->sequence);
  try {
    if (search.fetch) search.fetch(name);
    OpenCheckpoint checkpoint(catalog, *item, search.workers);
    use(checkpoint);
    return {};
  } catch (const Error& error) {
    if (error.code() != ErrorCode::damaged)
      fail(error.code(), "{}: {}", (catalog.context().directory / name).native(), error.what());
    if (search.is_writer) {
      catalog.reload({name});
      record_damage(catalog, name, error.what());
    }
    return {.damage = error.what()};
  }
}

}  // namespace

std::optional<std::string> use_newest_good(Catalog& catalog, const SearchOptions& search,
                                           const std::function<void(OpenCheckpoint&)>& use) {
  std::vector<std::string> names = names_to_try(catalog, search.log);
  if (names.empty()) {
    if (search.is_writer) refuse_if_newer_elsewhere(catalog, 0);
    refuse_to_start_over(catalog);
    return std::nullopt;
  }
  if (search.is_writer && !search.accept_unhealthy) prefer_resume_points(catalog, search.log, names);
  std::string newest_problem;
  bool any_unhealthy = false;
  for (const std::string& name : names) {
    if (!catalog.named(name)) continue;
    Rejection rejection = try_to_use(catalog, name, search, use);
    if (!rejection.damage.empty() && search.mend && search.mend(name, rejection.damage)) {
      catalog.reload({name});
      record_damage(catalog, name, "");
      rejection = try_to_use(catalog, name, search, use);
    }
    if (rejection.damage.empty() && rejection.health.empty()) return name;
    any_unhealthy |= !rejection.health.empty();
    const std::string problem =
        rejection.damage.empty() ? rejection.health : "is damaged: " + rejection.damage;
    search.log.warn("passing over {}, which {}", name, problem);
    if (newest_problem.empty()) newest_problem = fmt::format("{}, {}", name, problem);
  }
  fail(ErrorCode::damaged, "{} has no good checkpoint; the newest, {}{}",
       catalog.context().directory.native(), newest_problem,
       any_unhealthy ? "; resume with accept_unhealthy to take it anyway" : "");
}

}  // namespace ckpt::internal
