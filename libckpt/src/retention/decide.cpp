#include "retention/decide.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <limits>
#include <utility>

#include "formats/text/units.hpp"

namespace ckpt::internal {
namespace {

using std::chrono::seconds;

constexpr std::int64_t default_keep_emergency = 2;
constexpr std::int64_t default_keep_spikes = 3;
constexpr seconds default_keep_abandoned_for = std::chrono::days(7);
constexpr std::int64_t unlimited = std::numeric_limits<std::int64_t>::max();

template <typename T>
bool is_on(const std::optional<T>& setting) {
  return setting && *setting > T{};
}

bool has_window(const Retention& policy) { return is_on(policy.keep_last) || is_on(policy.keep_within); }

bool has_policy(const Retention& policy) {
  return has_window(policy) || is_on(policy.major_every) || is_on(policy.keep_major) ||
         is_on(policy.keep_best) || is_on(policy.max_bytes) || policy.keep_emergency ||
         policy.keep_abandoned_for;
}

bool is_sound_and_live(const Candidate& it) { return it.sound && !it.abandoned_at; }
bool is_emergency(const Candidate& it) { return it.kind == Kind::emergency; }

// Computes one Verdict. Each candidate starts with the reason that it has on its own, and each rule that
// keeps it may replace that with an earlier Reason. Only the size budget, which comes last, turns a keep into
// a delete.
class Decision {
 public:
  Decision(std::span<const Candidate> candidates, const Retention& policy, Timestamp now)
      : all_(candidates), policy_(policy), now_(now), relied_on_(candidates.size()) {}

  Verdict run() && {
    verdict_.reasons.reserve(all_.size());
    for (std::size_t position = 0; position < all_.size(); ++position) {
      if (all_[position].sound && all_[position].good) newest_good_ = &all_[position];
    }
    for (const Candidate& it : all_) verdict_.reasons.push_back(initial_reason(it));
    for (std::size_t position = 0; position < all_.size(); ++position) {
      if (verdict_.reasons[position] == Reason::may_be_needed && has_settled(all_[position]))
        verdict_.stranded.push_back(position);
    }
    keep_windows();
    keep_best();
    keep_always();
    meet_budget();
    if (!newest_good_) {
      for (Reason& reason : verdict_.reasons) reason = keeps(reason) ? reason : Reason::none_is_good;
    }
    for (std::size_t position = all_.size(); position-- > 0;) {
      if (relied_on_[position] && keeps(verdict_.reasons[position])) verdict_.relied_on.push_back(position);
    }
    return std::move(verdict_);
  }

 private:
  bool is_major(const Candidate& it) const {
    return it.kind == Kind::major ||
           (is_on(policy_.major_every) && it.step % policy_.major_every.value_or(1) == 0);
  }

  bool has_settled(const Candidate& it) const { return now_ - it.changed >= settling_time; }

  // A short or missing file does not prove damage, because the rest may be on its way here, or on its way
  // elsewhere. Even a wrong checksum may come from a copy that sets a file's size before it fills it.
  Reason reason_for_unsound(const Candidate& it) const {
    // With keep_best, any of them may be the best, since its score may be among the files that are missing.
    const bool is_precious = !it.kind_is_known || is_major(it) || is_on(policy_.keep_best) || it.spike_at;
    if (!it.partial) return is_precious && !has_settled(it) ? Reason::may_be_copied : Reason::old_damaged;
    if (is_precious || !newest_good_ || newest_good_ < &it) return Reason::may_be_needed;
    return has_settled(it) ? Reason::old_damaged : Reason::may_be_copied;
  }

  Reason initial_reason(const Candidate& it) const {
    if (it.pinned) return Reason::pinned;
    if (!it.sound) return reason_for_unsound(it);
    if (it.abandoned_at) {
      const bool recent =
          now_ - *it.abandoned_at < policy_.keep_abandoned_for.value_or(default_keep_abandoned_for);
      return recent ? Reason::recently_abandoned : Reason::long_abandoned;
    }
    if (is_major(it)) return is_on(policy_.keep_major) ? Reason::old_major : Reason::major;
    if (is_emergency(it)) return Reason::old_emergency;
    return has_window(policy_) ? Reason::outside_window : Reason::no_window;
  }

  void keep(std::size_t position, Reason reason) {
    verdict_.reasons[position] = std::min(verdict_.reasons[position], reason);
  }

  template <typename Filter>
  void keep_newest(std::int64_t count, Reason reason, Filter wanted) {
    const bool counted = count != unlimited;
    for (std::size_t position = all_.size(); position-- > 0 && count > 0;) {
      if (!wanted(all_[position])) continue;
      keep(position, reason);
      if (counted) relied_on_[position] = true;
      --count;
    }
  }

  // A step may be saved twice, as at the end of an epoch. That must not push an earlier step out.
  template <typename Filter>
  void keep_newest_steps(std::int64_t count, Reason reason, Filter wanted) {
    keep_newest(count, reason, wanted);
    std::optional<std::int64_t> step;
    keep_newest(count, reason, [&](const Candidate& it) {
      return wanted(it) && it.is_resume_point && std::exchange(step, it.step) != it.step;
    });
  }

  void keep_windows() {
    keep_newest_steps(policy_.keep_last.value_or(0), Reason::last,
                      [](const Candidate& it) { return is_sound_and_live(it) && !is_emergency(it); });
    keep_newest(policy_.keep_emergency.value_or(default_keep_emergency), Reason::emergency,
                [](const Candidate& it) { return is_sound_and_live(it) && is_emergency(it); });
    keep_newest_steps(policy_.keep_major.value_or(0), Reason::major,
                      [&](const Candidate& it) { return is_sound_and_live(it) && is_major(it); });
    if (!is_on(policy_.keep_within)) return;
    // One checkpoint from a host with a wrong clock must not push out all the others.
    Timestamp newest{};
    for (const Candidate& it : all_) {
      if (is_sound_and_live(it) && it.timestamp <= now_) newest = std::max(newest, it.timestamp);
    }
    const Timestamp oldest = newest - policy_.keep_within.value_or(seconds{});
    keep_newest(unlimited, Reason::within,
                [&](const Candidate& it) { return is_sound_and_live(it) && it.timestamp >= oldest; });
  }

  void keep_best() {
    if (!is_on(policy_.keep_best)) return;
    std::vector<std::size_t> best = rank(all_, policy_);
    best.resize(std::min(best.size(), static_cast<std::size_t>(policy_.keep_best.value_or(0))));
    for (const std::size_t position : best) {
      keep(position, Reason::best);
      relied_on_[position] = true;
    }
    keep_newest(2, Reason::awaits_score, [](const Candidate& it) {
      return is_sound_and_live(it) && it.good && !is_emergency(it) && !it.score;
    });
    keep_newest(unlimited, Reason::awaits_score,
                [](const Candidate& it) { return is_sound_and_live(it) && it.score_unreadable; });
    verdict_.metric_missing =
        !all_.empty() && std::ranges::none_of(all_, [](const Candidate& it) { return it.score.has_value(); });
  }

  void keep_always() {
    keep_newest(1, Reason::newest_sound, is_sound_and_live);
    keep_newest(1, Reason::newest_good, [](const Candidate& it) { return is_sound_and_live(it) && it.good; });
    keep_newest(1, Reason::newest_good,
                [](const Candidate& it) { return is_sound_and_live(it) && it.good && it.is_resume_point; });
    keep_newest(1, Reason::newest_with_all_values, [](const Candidate& it) {
      return is_sound_and_live(it) && it.good && it.is_resume_point && !it.lacks_values;
    });
    // If no alarm was raised, this picks the newest sound checkpoint again and keeps nothing more.
    keep_newest(1, Reason::before_alarm,
                [](const Candidate& it) { return is_sound_and_live(it) && !is_emergency(it) && !it.alarm; });
    const auto is_held = [&](const Candidate& it) {
      return it.sound && it.spike_at && now_ - *it.spike_at < spike_hold;
    };
    const std::int64_t spikes = policy_.keep_spikes.value_or(default_keep_spikes);
    keep_newest(spikes, Reason::before_spike, is_held);
    keep_newest(spikes, Reason::before_spike,
                [&](const Candidate& it) { return is_held(it) && it.is_rewind_target; });
    keep_newest(2, Reason::for_diagnosis, [](const Candidate& it) { return !it.sound; });
    for (std::size_t position = 0; position < all_.size(); ++position) {
      const Candidate& it = all_[position];
      if (it.sound && it.is_unsent && (it.must_be_sent || is_major(it)))
        keep(position, Reason::awaits_mirror);
    }
    // If no checkpoint on the live line is good, those that were rolled back may be all that is left of the
    // run.
    if (std::ranges::none_of(all_, [](const Candidate& it) { return is_sound_and_live(it) && it.good; })) {
      keep_newest(1, Reason::newest_good, [](const Candidate& it) { return it.sound && it.good; });
    }
  }

  void meet_budget() {
    if (!is_on(policy_.max_bytes)) return;
    const std::uint64_t budget = policy_.max_bytes.value_or(0);
    std::uint64_t total = 0;
    DiskUse use;
    for (std::size_t position = 0; position < all_.size(); ++position) {
      if (keeps(verdict_.reasons[position])) total += all_[position].bytes - use.add(all_[position].shared);
    }
    const auto give_up = [&](auto wanted) {
      for (std::size_t position = 0; position < all_.size() && total > budget; ++position) {
        Reason& reason = verdict_.reasons[position];
        if (!keeps(reason) || reason < Reason::last || !wanted(all_[position])) continue;
        reason = Reason::over_budget;
        total -= all_[position].bytes - use.remove(all_[position].shared);
      }
    };
    give_up([](const Candidate& it) { return it.abandoned_at.has_value(); });
    give_up(is_emergency);
    give_up([](const Candidate&) { return true; });
    verdict_.bytes_over_budget = total - std::min(total, budget);
  }

  std::span<const Candidate> all_;
  const Retention& policy_;
  Timestamp now_;
  const Candidate* newest_good_ = nullptr;  // It may be rolled back.
  std::vector<bool> relied_on_;
  Verdict verdict_;
};

}  // namespace

Verdict decide(std::span<const Candidate> candidates, const Retention& policy, Timestamp now) {
  if (!has_policy(policy)) return {std::vector(candidates.size(), Reason::no_policy), {}};
  return Decision(candidates, policy, now).run();
}

std::vector<std::size_t> rank(std::span<const Candidate> candidates, const Retention& policy) {
  const double sign = policy.best_mode == BestMode::max ? -1 : 1;
  std::vector<std::pair<double, std::size_t>> scored;
  for (std::size_t position = 0; position < candidates.size(); ++position) {
    const Candidate& it = candidates[position];
    if (is_sound_and_live(it) && it.good && it.score && !std::isnan(*it.score))
      scored.emplace_back(sign * *it.score, position);
  }
  std::ranges::sort(scored);
  std::vector<std::size_t> positions;
  positions.reserve(scored.size());
  for (const auto& [score, position] : scored) positions.push_back(position);
  return positions;
}

std::optional<std::size_t> sole_survivor(std::span<const Candidate> candidates, const Verdict& verdict) {
  // A resume needs a good checkpoint, so those are tried first. If there is no sole good one, a sole sound
  // one is still worth checking.
  for (const auto usable : {&Candidate::good, &Candidate::sound}) {
    std::vector<std::size_t> survivors;
    bool deletes_any = false;
    for (std::size_t position = 0; position < candidates.size(); ++position) {
      if (!(candidates[position].*usable)) continue;
      deletes_any |= !keeps(verdict.reasons[position]);
      if (keeps(verdict.reasons[position]) && is_sound_and_live(candidates[position]))
        survivors.push_back(position);
    }
    if (deletes_any && survivors.size() == 1) return survivors[0];
  }
  return std::nullopt;
}

std::optional<double> score_of(const Metadata& metadata, const Retention& policy) {
  const std::string metric = best_metric(policy);
  const auto found = metadata.metrics.find(metric);
  if (found != metadata.metrics.end()) return found->second;
  return metric == "loss" ? metadata.loss : std::nullopt;
}

std::string explain(Reason reason, const Retention& policy) {
  const auto abandoned_for = [&] {
    return format_duration(policy.keep_abandoned_for.value_or(default_keep_abandoned_for));
  };
  const std::int64_t emergencies = policy.keep_emergency.value_or(default_keep_emergency);
  switch (reason) {
    case Reason::no_policy:
      return "no policy is set";
    case Reason::pinned:
      return "pinned";
    case Reason::major:
      return "major";
    case Reason::best:
      return fmt::format("among the best {} by {}", policy.keep_best.value_or(0), best_metric(policy));
    case Reason::newest_sound:
      return "the newest sound checkpoint";
    case Reason::newest_good:
      return "the newest good checkpoint";
    case Reason::newest_with_all_values:
      return "the last one that lacks no value";
    case Reason::before_alarm:
      return "the last one before an unresolved alarm";
    case Reason::before_spike:
      return "the last good one before a loss spike";
    case Reason::for_diagnosis:
      return "damaged, kept for diagnosis";
    case Reason::awaits_score:
      return fmt::format("awaits its {}", best_metric(policy));
    case Reason::may_be_copied:
      return "not whole, and changed in the last day, so a copy may be under way";
    case Reason::may_be_needed:
      return "files are short or missing, and it may be a major, the best or the newest";
    case Reason::none_is_good:
      return "the run has no good checkpoint";
    case Reason::awaits_mirror:
      return "has yet to reach the mirror";
    case Reason::last:
      return fmt::format("among the last {}", policy.keep_last.value_or(0));
    case Reason::emergency:
      return fmt::format("among the last {} emergency snapshots", emergencies);
    case Reason::within:
      return fmt::format("within {} of the newest", format_duration(policy.keep_within.value_or(seconds{})));
    case Reason::no_window:
      return "neither keep_last nor keep_within is set";
    case Reason::recently_abandoned:
      return fmt::format("rolled back less than {} ago", abandoned_for());
    case Reason::outside_window:
      return "minor, and outside the window";
    case Reason::old_major:
      return fmt::format("not among the last {} majors", policy.keep_major.value_or(0));
    case Reason::old_emergency:
      return fmt::format("not among the last {} emergency snapshots", emergencies);
    case Reason::old_damaged:
      return "damaged, and not among the newest two such";
    case Reason::long_abandoned:
      return fmt::format("rolled back more than {} ago", abandoned_for());
    case Reason::over_budget:
      return fmt::format("over the budget of {}", format_size(policy.max_bytes.value_or(0)));
  }
  return {};
}

}  // namespace ckpt::internal
