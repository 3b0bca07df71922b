#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "foreign/folders.hpp"
#include "foreign/items.hpp"
#include "formats/fail.hpp"
#include "formats/native/wire.hpp"
#include "store/policy_file.hpp"
#include "store/reference.hpp"

namespace ckpt::internal {
namespace {

// Each series is a line of its own, so a reference may select a checkpoint in several.
std::vector<ForeignItem> select_live(const std::vector<ForeignItem>& items, const Reference& ref,
                                     const Retention& policy) {
  const bool needs_whole = ref.is_latest() || ref.is_best();
  std::map<std::string, std::vector<const ForeignItem*>> all_series;
  for (const ForeignItem& item : items) {
    if (item.info.live && (item.info.status == Status::ok || !needs_whole))
      all_series[item.info.series].push_back(&item);
  }
  std::vector<ForeignItem> found;
  for (const auto& [name, series] : all_series) {
    std::vector<Candidate> line;
    for (const ForeignItem* item : series) {
      Candidate& candidate = line.emplace_back(item->to_candidate(policy));
      // Unless the policy names a metric, the trainer's own choice ranks first, whatever its loss.
      if (policy.best_metric || !item->is_trainers_best) continue;
      candidate.good = true;
      candidate.score = policy.best_mode == BestMode::max ? HUGE_VAL : -HUGE_VAL;
    }
    for (const std::size_t position : ref.select(line, policy)) found.push_back(*series[position]);
  }
  return found;
}

// A script that uses Accelerate ends with save_pretrained() into the folder that has its checkpoints. Such a
// folder is read as that model.
bool has_final_model(const Context& context, const std::vector<ForeignItem>& items) {
  const auto is_plain_folder = [](const ForeignItem& it) {
    return it.is_folder() && !(it.name_layout && it.name_layout->contents == &trainer_layout());
  };
  return std::ranges::all_of(items, is_plain_folder) && is_model_folder(*context.fs, context.directory);
}

}  // namespace

void ForeignRun::mark_best(std::vector<ForeignItem>& items) const {
  try {
    for (const ForeignItem& best : select_live(items, Reference("best"), read_policy(home()))) {
      for (ForeignItem& item : items) item.info.best |= item.info.id == best.info.id;
    }
  } catch (const Error&) {
    // Ignored: a listing does not need ckpt.toml.
  }
}

ForeignItem ForeignRun::resolve(std::string_view text) const {
  const Reference ref(text);
  if (ref.is_latest() && !context.only.empty()) return item_named(context.only);
  const Retention policy = ref.is_best() ? read_policy(home()) : Retention{};
  const std::vector<ForeignItem> all = items();
  if (ref.is_latest() && pattern.empty() && has_final_model(context, all)) {
    Context parent = context;
    parent.directory = context.directory.parent_path();
    return ForeignRun{parent, ""}.item_named(context.directory.filename());
  }
  for (const ForeignItem& item : all) {
    if (item.info.id == ref.name() || is_same_file(*context.fs, ref.name(), item.info.path)) return item;
  }

  std::vector<ForeignItem> found = select_live(all, ref, policy);
  if (found.size() == 1) return std::move(found[0]);
  if (found.empty()) {
    if (is_plain_name(ref.name()) && context.fs->status(context.directory / ref.name()))
      return item_named(ref.name());
    ref.fail_not_found(context.directory);
  }
  std::vector<std::string> ids;
  ids.reserve(found.size());
  for (const ForeignItem& item : found) ids.push_back(item.info.id);
  fail(ErrorCode::invalid_argument, "'{}' could be {}; name one of these, or choose a series with --pattern",
       ref.text(), fmt::join(ids, " or "));
}

}  // namespace ckpt::internal
