#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>

#include "ckpt/manager.hpp"
#include "ranks/leader_log.hpp"
#include "store/batch_sizes.hpp"

namespace ckpt::internal {

// Runs `pass` on each slice of the batch, and returns the weighted sum of its results.
double run_slices(std::int64_t batch_size, std::int64_t slice_size,
                  const std::function<double(const MicroBatch&)>& pass);

// Chooses the micro-batch size, from what the trainer asked for, the resumed checkpoint, and what earlier
// starts have stored in batch_size.json. A size of 0 means the whole batch.
//
// Invariant: under `ckpt run`, batch_size.json holds the size in use before a step runs with it, because a
// process that the kernel kills can't say afterwards what size it had.
class BatchSizer {
 public:
  BatchSizer(const Context& context, const Team& team, std::int64_t requested);

  std::int64_t size() const { return size_; }
  std::int64_t requested() const { return requested_; }
  bool is_reduced() const { return size_ != requested_; }
  std::int64_t slice_size(std::int64_t batch_size) const {
    return size_ > 0 ? std::min(size_, batch_size) : batch_size;
  }
  const BatchSizes& stored() const { return stored_; }

  // Each of these three chooses the size again.
  void start(BatchSizes stored);
  void resume_from(const Metadata& checkpoint);
  void use_tuned_size();

  // Stores the result of a new search. It replaces whatever was learned before.
  void store_tuned_size(const std::string& search, std::int64_t size);

  // Takes note of this rank's samples in one step.
  void note_batch_size(std::int64_t samples);

  void halve(const std::string& cause);
  // Halves for good: the size in use has run out of memory.
  void halve_after_out_of_memory();

  // Growing undoes one halving, unless the larger size is known to run out of memory.
  bool may_grow() const { return larger_size().has_value(); }
  void grow();

  // Records that the size in use ran out of memory, so that the restart uses a smaller one.
  void note_out_of_memory();

 private:
  struct Resumed {
    std::int64_t size;
    std::int64_t requested;
  };

  std::int64_t last_slice_size() const { return last_batch_ > 0 ? slice_size(last_batch_) : size_; }
  std::int64_t full_size() const;
  std::optional<std::int64_t> larger_size() const;
  void choose_size();
  void note_size_in_use();
  void claim(BatchSizes& sizes) const;
  void update_file(const std::function<void(BatchSizes&)>& change);

  const Context& context_;
  const Team& team_;
  LeaderLog log_;
  std::string key_;  // Names the trainer's options. What was stored under other options does not apply.
  std::int64_t requested_;
  std::int64_t size_;
  BatchSizes stored_;  // As this start found it or the tuner has replaced it, with this start's ceiling.
  std::optional<Resumed> resumed_;
  std::int64_t last_batch_ = 0;
  std::int64_t largest_batch_ = 0;
  std::int64_t size_in_use_ = 0;
};

}  // namespace ckpt::internal
