#include "state/restore.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "formats/fail.hpp"
#include "formats/text/escape.hpp"
#include "formats/tree/tagged.hpp"
#include "formats/tree/walk.hpp"
#include "pipeline/missing_values.hpp"
#include "pipeline/per_rank_state.hpp"
#include "pipeline/transfer.hpp"
#include "store/usual_layout.hpp"

namespace ckpt::internal {
namespace {

bool is_within(const std::string& path, const std::string& prefix) {
  return path.starts_with(prefix) && (path.size() == prefix.size() || path[prefix.size()] == '.');
}

// The Check and the Loader that every Stateful is given during one restore. It collects the mismatches of all
// parts, so that one error can list them, and queues tensor reads until wait().
class Restorer final : public Check, public Loader {
 public:
  Restorer(TensorReader& reader, const Selection& selection, const Log& log)
      : reader_(reader), selection_(selection), log_(log) {}

  // Makes later keys relative to the part `name`. Returns false if nothing in that part is selected.
  bool enter(std::string_view name) {
    name_ = name;
    const auto reaches_inside = [&](const std::string& it) { return is_within(it, name_); };
    return wanted("") ||
           (std::ranges::any_of(selection_.only, reaches_inside) && !matches(selection_.skip, name_));
  }

  bool wanted(const std::string& key) override {
    const std::string path = child_path(name_, key);
    const bool listed = matches(selection_.only, path);
    return !matches(selection_.skip, path) && (listed || selection_.only.empty());
  }

  void mismatch(const std::string& key, const std::string& what) override {
    mismatches_.push_back(escape_for_terminal(child_path(name_, key) + " " + what));
  }

  void tensor(const std::string& key, const Value& saved, const TensorView& live) override {
    with_context(key, [&] { validate(live); });
    const auto* tensor = saved.get_if<SavedTensor>();
    if (!tensor || tensor->dtype != live.dtype || tensor->shape != live.whole_shape()) {
      const SavedTensor whole{.dtype = live.dtype, .shape = live.whole_shape()};
      mismatch(key, fmt::format("is {} in the checkpoint and {} here", describe(saved), describe(whole)));
      return;
    }
    const std::string tie = tie_key(live);
    const auto& [hash, path] = ties_.try_emplace(tie, tensor->hash, child_path(name_, key)).first->second;
    if (!tie.empty() && hash != tensor->hash)
      mismatch(key, fmt::format("is tied to {} here, but they differ in the checkpoint", path));
  }

  void throw_mismatches() {
    for (const auto* paths : {&selection_.only, &selection_.skip}) {
      for (const std::string& path : *paths) {
        if (!used_.contains(path))
          mismatches_.push_back(
              escape_for_terminal(path) +
              " is in `only`, `skip` or `allow_missing`, but names nothing that can be restored by itself");
      }
    }
    if (mismatches_.empty()) return;
    std::string message = "it does not fit the tracked state, and nothing was restored from it:";
    for (const std::string& line : mismatches_) message += "\n  " + line;
    throw Error(ErrorCode::mismatch, message);
  }

  void warn(const std::string& message) override { log_.warn("{}: {}", name_, message); }
  void read_into(const SavedTensor& saved, TensorView target) override {
    queue_.emplace_back(saved, std::move(target));
  }
  bool keeps_new_options() const override { return selection_.keep_new_options; }
  void wait() override { reader_.read(std::exchange(queue_, {})); }
  Value load(const Value& saved) override {
    return load_tensors(saved, [&](const TensorReads& reads) { reader_.read(reads); });
  }

 private:
  bool matches(const std::vector<std::string>& prefixes, const std::string& path) {
    bool any = false;
    for (const std::string& prefix : prefixes) {
      if (!is_within(path, prefix)) continue;
      used_.insert(prefix);
      any = true;
    }
    return any;
  }

  TensorReader& reader_;
  const Selection& selection_;
  const Log& log_;
  std::string name_;
  std::set<std::string> used_;
  std::vector<std::string> mismatches_;
  std::unordered_map<std::string, std::pair<Hash128, std::string>> ties_;
  TensorReads queue_;
};

void check_part(Restorer& restorer, Stateful& state, const Value* saved) {
  if (!saved) {
    restorer.mismatch("", "is not in the checkpoint; to start it afresh, put it in `allow_missing`");
    return;
  }
  try {
    state.check(*saved, restorer);
  } catch (const Error& error) {
    restorer.mismatch("", fmt::format("does not fit: {}", error.what()));
  }
}

bool has_path(const Map& saved, const std::string& path) {
  const std::string name = path.substr(0, path.find('.'));
  const Value* part = saved.find(name);
  if (!part || name == path) return part != nullptr;
  bool found = false;
  for_each_leaf(*part, name, [&](const std::string& leaf, const Value&) { found |= is_within(leaf, path); });
  return found;
}

// Returns the selection with those of `allow_missing` skipped that the checkpoint lacks.
Selection with_absent_skipped(Selection selection, const Map& saved) {
  for (const std::string& path : selection.allow_missing) {
    if (!has_path(saved, path)) selection.skip.push_back(path);
  }
  return selection;
}

// Says what was not restored, although a resume usually restores it.
void warn_of_gaps(const Tracked& tracked, const Map& saved, const Selection& asked,
                  const MissingValues& missing, const Log& log) {
  for (const std::string& path : asked.allow_missing) {
    if (!has_path(saved, path)) log.warn("the checkpoint lacks '{}', which starts afresh", path);
  }
  for (const std::string& path : asked.skip) {
    const auto holds_path = [&](const Tracked::Part& it) { return is_within(path, it.name); };
    if (asked.weights_only || std::ranges::none_of(tracked.parts(), holds_path) || !has_path(saved, path))
      continue;
    log.warn(
        "'{}' is in the checkpoint, but in `skip`, so it starts afresh; `allow_missing` would restore it",
        path);
  }
  if (missing.empty()) return;
  log.warn("the checkpoint lacks values that could not be stored, so the run may not repeat bit for bit: {}",
           describe_missing(missing));
}

}  // namespace

void restore(Tracked& tracked, TensorReader& reader, const Selection& asked, const Log& log, bool& changed) {
  const Map saved = state_of_rank(reader.index().state.as<Map>(), asked.rank);
  const Selection selection = with_absent_skipped(asked, saved);
  Restorer restorer(reader, selection, log);
  std::vector<const Tracked::Part*> parts;
  for (const Tracked::Part& part : tracked.parts()) {
    if (part.name == model_files_name) continue;
    if (!restorer.enter(part.name) || (selection.is_added_rank && part.scope == Scope::per_rank)) continue;
    if (selection.weights_only && selection.only.empty() && !part.state->holds_weights()) continue;
    parts.push_back(&part);
    check_part(restorer, *part.state, saved.find(part.name));
  }
  if (selection.weights_only && parts.empty())
    fail(ErrorCode::invalid_argument, "no weights are tracked; name the parts to restore in `only`");
  std::vector<std::string> untracked;
  for (const auto& [key, value] : saved) {
    const std::string name = to_string(key);
    const bool is_tracked =
        name == rng_name || std::ranges::count(tracked.parts(), name, &Tracked::Part::name) > 0;
    if (is_tracked || is_kept_for_export(value) || !restorer.enter(name)) continue;
    if (selection.only.empty() && config_in(key, value) == reader.index().config) continue;
    if (!selection.only.empty()) restorer.mismatch("", "is in `only`, but is not tracked");
    if (!selection.weights_only) untracked.push_back(name);
  }
  const bool with_rng =
      restorer.enter(rng_name) && tracked.runtime() && (!selection.weights_only || !selection.only.empty());
  restorer.throw_mismatches();

  changed = true;
  MissingValues missing;
  for (const Tracked::Part* part : parts) {
    restorer.enter(part->name);
    part->state->restore(saved.at(part->name), restorer);
    if (contains_tag(saved.at(part->name), missing_tag))
      missing.merge(missing_values({{part->name, saved.at(part->name)}}));
  }
  restorer.wait();
  if (!asked.is_backup) warn_of_gaps(tracked, saved, asked, missing, log);
  for (const std::string& name : untracked)
    log.warn(
        "the checkpoint holds '{}', which is not tracked; later checkpoints will lack it unless you track it",
        name);
  tracked.find_devices();
  if (!with_rng) return;
  const Value* rng = saved.find(std::string(rng_name));
  if (selection.is_added_rank) {
    if (rng) tracked.runtime()->adopt_data_order(*rng);
    return;
  }
  const std::string problem =
      rng ? tracked.runtime()->restore_rng(*rng, tracked.devices()) : "the checkpoint has no random state";
  if (!problem.empty()) log.warn("{}, so the run will not repeat bit for bit", problem);
}

std::string world_size_change(const Tracked& tracked, const Metadata& saved, int ranks) {
  const std::int64_t before = saved.first_rank_only ? 1 : saved.at.world_size;
  if (before == ranks) return {};
  std::vector<std::string_view> own;
  if (tracked.runtime()) own.push_back(rng_name);
  for (const Tracked::Part& part : tracked.parts()) {
    if (part.scope == Scope::per_rank) own.push_back(part.name);
  }
  const std::int64_t first = std::min<std::int64_t>(before, ranks),
                     last = std::max<std::int64_t>(before, ranks) - 1;
  const std::string who =
      first == last ? fmt::format("rank {}", first) : fmt::format("ranks {} to {}", first, last);
  std::string loss = fmt::format("what {} alone had is dropped", who);
  if (ranks > before) {
    loss = fmt::format("{} will have rank 0's buffers and other values", who);
    if (!own.empty()) loss += fmt::format(", and no saved state for {}", fmt::join(own, ", "));
  }
  return fmt::format(
      "the checkpoint was saved by {} rank{} and this job has {}. Replicated and sharded state is restored "
      "in full, but {}; the run will not repeat bit for bit",
      before, before == 1 ? "" : "s", ranks, loss);
}

std::vector<std::string> config_differences(const Value& saved, const Value& now) {
  std::map<std::string, std::pair<const Value*, const Value*>> leaves;
  for_each_leaf(saved, "config",
                [&](const std::string& path, const Value& leaf) { leaves[path].first = &leaf; });
  for_each_leaf(now, "config",
                [&](const std::string& path, const Value& leaf) { leaves[path].second = &leaf; });
  const auto shown = [](const Value* leaf) { return leaf ? describe(*leaf) : "not set"; };
  std::vector<std::string> lines;
  for (const auto& [path, pair] : leaves) {
    if (pair.first && pair.second && *pair.first == *pair.second) continue;
    lines.push_back(fmt::format("{} was {} and is now {}", path, shown(pair.first), shown(pair.second)));
  }
  return lines;
}

}  // namespace ckpt::internal
