#pragma once

#include <string>

#include "store/batch_sizes.hpp"
#include "tuner/size_search.hpp"
#include "tuner/trials.hpp"

namespace ckpt::internal {

// Searches for the best batch size by running real training steps, and then puts the tracked state back.
//
// Invariant: each size is in batch_size.json before its trial starts. The kernel kills without notice, and
// the next start must know which size to stay under.
class Tuner {
 public:
  // `key` names the search, so that a start with other options ignores what this one has stored.
  Tuner(const Context& context, const Options& options, const Trials& trials, std::string key)
      : context_(context), options_(options), trials_(trials), key_(std::move(key)) {}

  // `stored` is what earlier starts have learned.
  std::int64_t run(const BatchSizes& stored);

  // False if run() has thrown and could not put the state back.
  bool is_state_intact() const { return is_state_intact_; }

 private:
  void announce_trial(std::int64_t size, std::int64_t largest_fit);
  Trial run_trials(SizeSearch& search, bool is_capped, const std::function<void()>& put_back);

  const Context& context_;
  const Options& options_;
  Trials trials_;
  std::string key_;
  bool is_state_intact_ = true;
};

}  // namespace ckpt::internal
