#include "store/summary.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "formats/fail.hpp"
#include "store/policy_file.hpp"
#include "store/prune_plan.hpp"
#include "store/repair.hpp"
#include "store/spikes.hpp"
#include "store/state_check.hpp"

namespace ckpt {

std::string_view name_of(RunState state) {
  constexpr std::array<std::string_view, 6> names{"running", "stalled", "finished",
                                                  "stopped", "crashed", "diverged"};
  return names.at(static_cast<std::size_t>(state));
}

namespace internal {
namespace {

// Returns an empty string unless the live line ends in a divergence.
std::string divergence_of(const Catalog& catalog, const RunSummary& run, const Item* newest) {
  const SpikeRecord* record = spike_to_rewind(catalog.state().spikes);
  if (record && record->spike.has_diverged) {
    // A rollback takes the spike off the record only at the next resume.
    const std::vector<Move>& moves = catalog.state().moves;
    const bool is_rolled_back =
        !moves.empty() && moves.back().time > record->time && run.step < record->spike.step;
    const bool is_back = run.step > record->spike.step && run.loss && has_recovered(*run.loss, record->spike);
    if (!is_rolled_back && !is_back) return describe_spike(record->spike);
  }
  return newest && !newest->metadata()->finite ? newest->name() + " is not finite" : "";
}

void add_disk_use(const Catalog& catalog, Survey& survey) {
  DiskUse use;
  for (const Item& item : catalog.items()) {
    survey.summary.bytes += item.entry.bytes;
    for (const SharedFile& file : item.entry.shared) {
      const std::uint64_t counted = use.add({&file, 1});
      survey.summary.bytes -= counted;
      if (counted == 0) survey.shared.push_back(file);
    }
  }
}

std::uint64_t prunable_bytes(const Catalog& catalog, const Liveness& trainer) {
  const Retention policy = read_policy(catalog.context());
  if (!missing_for_prune(catalog).empty()) return 0;
  FreedBytes freed;
  const PrunePlan plan(catalog, policy, !trainer.is_alive());
  for (const Item* item : plan.to_delete()) freed.add(item->entry.unshared_bytes, item->entry.shared);
  return freed.total();
}

// This reads no more of the log than its end. A fault in state.json goes into `problems`.
Catalog catalog_for_survey(const Context& context, std::vector<std::string>& problems) {
  try {
    Catalog catalog(context);
    refuse_lost_state(catalog);
    refuse_outdated_state(catalog, {});
    return catalog;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::damaged) throw;
    problems.emplace_back(error.what());
  }
  return catalog_for_reading(context);
}

}  // namespace

Survey survey_run(const Catalog& catalog, const Liveness& trainer, std::vector<std::string> problems) {
  Survey survey{{.state = trainer.state, .detail = trainer.detail, .problems = std::move(problems)}};
  RunSummary& run = survey.summary;
  const Item* newest = nullptr;
  for (const Item& item : catalog.items()) {
    if (item.live && item.is_sound()) newest = &item;
    if (item.live && !item.is_sound())
      run.problems.push_back(
          fmt::format("{} is {}: {}", item.name(), name_of(item.status), catalog.problem_of(item)));
  }
  if (newest) {
    run.step = newest->entry.step;
    run.loss = newest->metadata()->loss;
    run.last_checkpoint = newest->metadata()->timestamp;
  }
  // With no shared disk, the checkpoints are only in the mirror.
  if (const auto elsewhere = catalog.live_elsewhere();
      !elsewhere.empty() && (!newest || elsewhere.back().sequence > newest->sequence)) {
    run.step = elsewhere.back().step;
    run.loss.reset();
    run.last_checkpoint.reset();
    newest = nullptr;
  }
  if (trainer.step) run.step = trainer.step;
  if (trainer.loss) run.loss = trainer.loss;
  if (std::string divergence = divergence_of(catalog, run, newest); !divergence.empty()) {
    run.state = RunState::diverged;
    run.detail = fmt::format("{}; the trainer is {}", divergence,
                             trainer.is_alive() ? name_of(trainer.state) : "gone");
  }
  add_disk_use(catalog, survey);
  try {
    // A fault in state.json stops every prune.
    if (catalog.has_state_file()) run.prunable_bytes = prunable_bytes(catalog, trainer);
  } catch (const Error& error) {
    run.problems.emplace_back(error.what());
  }
  return survey;
}

std::pair<Catalog, Survey> survey_directory(const Context& context, std::chrono::seconds stall_timeout) {
  std::vector<std::string> problems;
  // The trainer is judged first, so that the catalog has the last checkpoint of one that has ended.
  const Liveness trainer = judge_liveness(context, stall_timeout);
  Catalog catalog = catalog_for_survey(context, problems);
  Survey survey = survey_run(catalog, trainer, std::move(problems));
  return {std::move(catalog), std::move(survey)};
}

}  // namespace internal
}  // namespace ckpt
