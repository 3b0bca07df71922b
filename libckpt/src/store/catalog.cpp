#include "store/catalog.hpp"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <string_view>
#include <tuple>
#include <unordered_set>
#include <utility>

#include "base/names.hpp"
#include "base/parallel.hpp"
#include "store/lineage.hpp"
#include "store/membership.hpp"
#include "store/spikes.hpp"

namespace ckpt::internal {
namespace {

constexpr std::size_t folders_per_thread = 256;

}  // namespace

Catalog::Catalog(const Context& context) : context_(context) { rescan(); }

void Catalog::read_own_files() {
  stored_state_ = read_state(context_);
  if (stored_state_) mirror_ = stored_state_->is_mirrored ? read_mirror_record(context_) : std::nullopt;
}

void Catalog::rescan() {
  // The state is read first, so that an error in it leaves the catalog as it was.
  read_own_files();
  scan();
  derive();
}

Catalog::Catalog(const Context& context, WithoutState) : context_(context) {
  scan();
  derive();
}

// A trainer may commit one checkpoint and delete another during a scan, which could then miss both. So if any
// folder was incomplete or vanished, the scan looks again at those folders, and for new ones, until nothing
// has changed.
void Catalog::scan() {
  constexpr int max_passes = 20;
  std::vector<Item> items;
  std::unordered_set<std::string> committed;
  std::vector<std::string> in_flux;
  for (int pass = 1;; ++pass) {
    std::vector<std::string> names = context_.fs->list(context_.directory);
    std::erase_if(names, [&](const std::string& name) { return committed.contains(name); });
    std::ranges::sort(names);
    std::vector<std::optional<Entry>> entries(names.size());
    parallel_for(
        names.size(), std::min(worker_count(), names.size() / folders_per_thread + 1),
        [&](std::size_t job, std::size_t /*worker*/) { entries[job] = load_entry(context_, names[job]); });

    std::erase_if(items, [](const Item& item) { return !item.entry.is_committed(); });
    items.reserve(items.size() + entries.size());
    const std::vector<std::string> in_flux_before = std::exchange(in_flux, {});
    for (std::size_t next = 0; next < names.size(); ++next) {
      std::optional<Entry>& entry = entries[next];
      if (entry && entry->is_committed()) {
        committed.insert(names[next]);
      } else if (step_in_name(names[next])) {
        in_flux.push_back(names[next]);
      }
      if (entry) items.push_back({std::move(*entry)});
    }
    if (in_flux.empty() || in_flux == in_flux_before || pass == max_passes) break;
  }
  items_ = std::move(items);
}

void Catalog::reload_state() {
  read_own_files();
  derive();
}

void Catalog::reload_mirror() {
  mirror_ = read_mirror_record(context_);
  derive();
}

void Catalog::store_state(StoreState state) {
  replace_file(*context_.fs, context_.directory / state_name, encode_state(state));
  stored_state_ = std::move(state);
  derive();
}

void Catalog::assume_state(StoreState state) {
  stored_state_.reset();
  state_ = std::move(state);
  derive();
}

void Catalog::reload(const std::vector<std::string>& names) {
  std::vector<std::string> gone;
  for (const std::string& name : names) {
    std::optional<Entry> entry = load_entry(context_, name);
    const auto item =
        std::find_if(items_.rbegin(), items_.rend(), [&](const Item& it) { return it.name() == name; });
    if (!entry) {
      gone.push_back(name);
    } else if (item == items_.rend()) {
      items_.push_back({std::move(*entry)});
    } else {
      item->entry = std::move(*entry);
    }
  }
  forget(gone);
}

void Catalog::forget(const std::vector<std::string>& names) {
  const std::unordered_set<std::string_view> gone(names.begin(), names.end());
  if (!gone.empty()) std::erase_if(items_, [&](const Item& item) { return gone.contains(item.name()); });
  for (const std::string& name : names) remembered_damage_.erase(name);
  derive();
}

void Catalog::forget_vanished() {
  const std::vector<std::string> names = context_.fs->list(context_.directory);
  const std::unordered_set<std::string_view> there(names.begin(), names.end());
  std::erase_if(items_, [&](const Item& item) { return !there.contains(item.name()); });
  derive();
}

void Catalog::remember_damage(const std::string& name, const std::string& problem) {
  remembered_damage_[name] = problem;
  if (problem.empty()) remembered_damage_.erase(name);
  derive();
}

void Catalog::remember_pin(std::int64_t sequence) {
  remembered_pins_.insert(sequence);
  derive();
}

void Catalog::remember_scored(const std::set<std::int64_t>& sequences) {
  remembered_scored_.insert(sequences.begin(), sequences.end());
  derive();
}

// Computes each item's place in the store from its entry and the state, and sorts the items.
void Catalog::derive() {
  // If state.json has gone missing under a running trainer, the state that was last read still applies.
  if (stored_state_) state_ = *stored_state_;
  adopt_copies(items_, state_);
  const Line line(state_.moves);
  for (Item& item : items_) {
    const Entry& entry = item.entry;
    const Identity* identity = entry.identity();
    item.ours = belongs_to(state_, entry);
    item.sequence = item.ours ? identity->sequence : 0;
    const bool on_line = item.ours && line.contains(item.sequence);
    // A checkpoint that is too damaged to name its store counts as live, because it may have been the latest.
    item.live = entry.is_committed() && (on_line || !identity);
    item.pinned =
        item.ours && (state_.pins.contains(item.sequence) || remembered_pins_.contains(item.sequence));
    item.lacks_score = item.ours && !entry.has_recorded_metrics &&
                       (state_.scored.contains(item.sequence) || remembered_scored_.contains(item.sequence));
    item.abandoned_at.reset();
    if (item.ours && !on_line) item.abandoned_at = time_abandoned(state_.moves, item.sequence);
    item.status = entry.status == Status::ok && known_damage(item) ? Status::damaged : entry.status;
    const MirroredCheckpoint* copy = mirror_ && item.ours ? mirror_->find(*identity, entry.name) : nullptr;
    item.mirrored = copy && copy->place == MirroredCheckpoint::Place::mirror && !mirror_->is_copy;
  }
  // A folder that is not ours has no sequence number in this store, so it is placed by its step.
  std::map<std::int64_t, std::int64_t> sequence_at_step;
  for (Item& item : items_) {
    if (item.ours) continue;
    if (sequence_at_step.empty()) {
      sequence_at_step[-1] = 0;
      for (const Item& it : items_) {
        if (it.ours && it.live) sequence_at_step[it.entry.step] = it.sequence;
      }
    }
    item.sequence = std::prev(sequence_at_step.upper_bound(item.entry.step))->second;
  }
  const auto order = [](const Item& it) {
    return std::tuple(it.sequence, !it.ours, it.entry.step, std::string_view(it.name()));
  };
  if (!std::ranges::is_sorted(items_, {}, order)) std::ranges::sort(items_, {}, order);
  find_leftovers();
}

// A trainer removes an unfinished save before it starts another. So if later checkpoints follow a folder that
// has a save's marker, the folder was copied during its save, and may well be committed by now.
void Catalog::find_leftovers() {
  const bool any_committed = has_checkpoints();
  bool is_followed = false;
  for (auto item = items_.rbegin(); item != items_.rend(); ++item) {
    const Entry& entry = item->entry;
    item->unfinished = !entry.is_committed() &&
                       (entry.marker == Marker::deleting || (entry.marker == Marker::saving && !is_followed));
    is_followed |= item->ours && !item->unfinished;
    // A half-deleted folder is not a leftover if nothing committed is left, because its data may be all that
    // remains of the run.
    item->leftover = item->unfinished && item->is_removable() && !item->pinned &&
                     (any_committed || !entry.has_data || (entry.origin && entry.origin->parent.empty()));
  }
}

const std::string* Catalog::known_damage(const Item& item) const {
  if (const auto found = remembered_damage_.find(item.name()); found != remembered_damage_.end())
    return &found->second;
  const auto found = state_.damage.find(item.sequence);
  return item.ours && found != state_.damage.end() ? &found->second : nullptr;
}

const Item* Catalog::named(std::string_view name) const {
  const auto found =
      std::find_if(items_.rbegin(), items_.rend(), [&](const Item& it) { return it.name() == name; });
  return found == items_.rend() ? nullptr : &*found;
}

bool Catalog::has_checkpoints() const {
  return std::ranges::any_of(items_, [](const Item& it) { return it.entry.is_committed(); });
}

const Item* Catalog::latest() const {
  const auto found = std::find_if(items_.rbegin(), items_.rend(), [](const Item& it) { return it.live; });
  return found == items_.rend() ? nullptr : &*found;
}

std::vector<MirroredCheckpoint> Catalog::live_elsewhere() const {
  std::vector<MirroredCheckpoint> found;
  if (!mirror_ || mirror_->is_copy) return found;
  std::unordered_set<std::string_view> here;
  for (const Item& item : items_) {
    if (item.entry.is_committed()) here.insert(item.name());
  }
  const Line line(state_.moves);
  for (const auto& [id, it] : mirror_->checkpoints) {
    if (it.place != MirroredCheckpoint::Place::pruned && line.contains(it.sequence) && !here.contains(id))
      found.push_back(it);
  }
  std::ranges::sort(found, {}, &MirroredCheckpoint::sequence);
  return found;
}

// The result is above every number in state.json, so that no old pin or damage record can apply to a new
// checkpoint.
std::int64_t Catalog::next_sequence() const {
  std::int64_t highest = items_.empty() ? 0 : items_.back().sequence;
  if (!state_.moves.empty()) highest = std::max(highest, state_.moves.back().first - 1);
  if (!state_.writers.empty()) highest = std::max(highest, state_.writers.rbegin()->first - 1);
  if (!state_.pins.empty()) highest = std::max(highest, *state_.pins.rbegin());
  if (!state_.scored.empty()) highest = std::max(highest, *state_.scored.rbegin());
  if (!state_.damage.empty()) highest = std::max(highest, state_.damage.rbegin()->first);
  for (const auto& [folder, identity] : state_.adopted) highest = std::max(highest, identity.sequence);
  for (const SpikeRecord& spike : state_.spikes) highest = std::max(highest, spike.held);
  if (mirror_) {
    for (const auto& [id, it] : mirror_->checkpoints) highest = std::max(highest, it.sequence);
  }
  return highest + 1;
}

Move Catalog::move_to(std::int64_t sequence, bool undo) const {
  const std::vector<MirroredCheckpoint> elsewhere = live_elsewhere();
  const std::int64_t last =
      std::max(latest() ? latest()->sequence : 0, elsewhere.empty() ? 0 : elsewhere.back().sequence);
  return {next_sequence(), sequence, last, undo, context_.now()};
}

std::string Catalog::problem_of(const Item& item) const {
  if (item.entry.status != Status::ok) return item.entry.problem;
  const std::string* damage = known_damage(item);
  return damage ? *damage : item.entry.metrics_problem;
}

CheckpointInfo Catalog::info(const Item& item) const {
  CheckpointInfo info{.id = item.name(),
                      .path = context_.directory / item.name(),
                      .step = item.entry.step,
                      .bytes = item.entry.bytes,
                      .status = item.status,
                      .problem = problem_of(item),
                      .live = item.live,
                      .pinned = item.pinned,
                      .copied_in = !item.ours && item.entry.identity(),
                      .mirrored = item.mirrored};
  if (const auto& manifest = item.entry.manifest) {
    info.metadata = manifest->metadata;
    info.parent = manifest->parent;
    info.tensor_bytes = manifest->tensor_bytes;
  }
  return info;
}

Candidate Item::to_candidate(const Retention& policy) const {
  Candidate candidate{.step = entry.step,
                      .bytes = entry.bytes,
                      .sound = is_sound(),
                      .good = is_good(),
                      .pinned = pinned || !is_removable(),
                      .abandoned_at = abandoned_at,
                      .score_unreadable = lacks_score || !entry.metrics_problem.empty(),
                      .shared = entry.shared,
                      .partial = entry.status != Status::ok,
                      .kind_is_known = entry.manifest || (entry.origin && entry.origin->kind),
                      .changed = entry.changed,
                      .lacks_values = entry.manifest && entry.manifest->lacks_values};
  if (entry.origin) candidate.kind = entry.origin->kind.value_or(Kind::minor);
  if (const Metadata* known = metadata()) {
    candidate.kind = known->kind;
    candidate.timestamp = known->timestamp;
    candidate.alarm = known->alarm;
    candidate.is_resume_point = is_resume_point(*known);
    candidate.score = score_of(*known, policy);
  }
  return candidate;
}

std::vector<Candidate> Catalog::candidates(const Retention& policy, std::vector<const Item*>& items) const {
  std::map<std::int64_t, Timestamp> spike_times;
  for (const SpikeRecord& spike : state_.spikes) spike_times[spike.held] = spike.time;
  const SpikeRecord* to_rewind = spike_to_rewind(state_.spikes);
  std::vector<Candidate> candidates;
  candidates.reserve(items_.size());
  for (const Item& item : items_) {
    if (!item.is_candidate()) continue;
    Candidate candidate = item.to_candidate(policy);
    if (const auto spike = spike_times.find(item.sequence); spike != spike_times.end())
      candidate.spike_at = spike->second;
    candidate.is_rewind_target = to_rewind && to_rewind->held == item.sequence;
    if (mirror_ && mirror_->sends) {
      const MirroredCheckpoint* copy = mirror_->find(*item.entry.identity(), item.name());
      candidate.is_unsent = !copy || copy->place == MirroredCheckpoint::Place::parts;
      candidate.must_be_sent = item.name() == mirror_->sending ||
                               std::ranges::count(state_.moves, item.sequence, &Move::parent) > 0;
    }
    candidates.push_back(candidate);
    items.push_back(&item);
  }
  return candidates;
}

}  // namespace ckpt::internal
