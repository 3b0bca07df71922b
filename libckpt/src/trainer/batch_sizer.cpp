#include "trainer/batch_sizer.hpp"

#include <cstdlib>
#include <utility>

#include "base/names.hpp"

namespace ckpt::internal {

double run_slices(std::int64_t batch_size, std::int64_t slice_size,
                  const std::function<double(const MicroBatch&)>& pass) {
  double sum = 0;
  for (std::int64_t begin = 0; begin < batch_size; begin += slice_size) {
    const std::int64_t size = std::min(slice_size, batch_size - begin);
    const double weight = static_cast<double>(size) / static_cast<double>(batch_size);
    sum += weight * pass({begin, size, weight});
  }
  return sum;
}

BatchSizer::BatchSizer(const Context& context, const Team& team, std::int64_t requested)
    : context_(context),
      team_(team),
      log_(context, team),
      key_(fmt::format("micro_batch_size {}, world_size {}", requested, team.size())),
      requested_(requested),
      size_(requested) {}

void BatchSizer::start(BatchSizes stored) {
  stored_ = std::move(stored);
  choose_size();
}

void BatchSizer::resume_from(const Metadata& checkpoint) {
  resumed_ = {checkpoint.micro_batch_size, checkpoint.full_micro_batch_size};
  choose_size();
}

void BatchSizer::store_tuned_size(const std::string& search, std::int64_t size) {
  stored_ = {.tuning = search, .tuned = size};
  if (team_.is_leader()) update_batch_sizes(context_, [&](BatchSizes& sizes) { sizes = stored_; });
  log_.event("tuned", fmt::format("batch size {}", size));
  resumed_.reset();
}

void BatchSizer::use_tuned_size() {
  requested_ = stored_.tuned;
  size_in_use_ = 0;
  choose_size();
}

// A size that the user has changed since the checkpoint wins over one that the guard had reduced.
void BatchSizer::choose_size() {
  std::int64_t size = resumed_ && resumed_->requested == requested_ ? resumed_->size : requested_;
  const std::int64_t too_large = stored_.trainer == key_ ? stored_.too_large : 0;
  if (too_large > 0 && (size == 0 || size >= too_large)) size = (too_large + 1) / 2;
  if (std::exchange(size_, size) != size && is_reduced())
    log_.warn("going on with micro-batches of {}, as reduced earlier in this run", size);
  note_size_in_use();
}

void BatchSizer::note_batch_size(std::int64_t samples) {
  last_batch_ = samples;
  largest_batch_ = std::max(largest_batch_, samples);
  note_size_in_use();
}

void BatchSizer::note_size_in_use() {
  const std::int64_t size = largest_batch_ > 0 ? slice_size(largest_batch_) : size_;
  if (std::exchange(size_in_use_, size) == size || !team_.is_leader() || !std::getenv(attempt_variable))
    return;
  update_file([&](BatchSizes& sizes) { sizes.in_use = size; });
}

void BatchSizer::halve(const std::string& cause) {
  const std::int64_t before = last_batch_ > 0 ? slice_size(last_batch_) : size_;
  if (before <= 1) return;
  size_ = (before + 1) / 2;
  const std::string message = fmt::format("micro-batches go from {} to {}: {}", before, size_, cause);
  log_.warn("{}", message);
  log_.event("micro-batch reduced", message);
  note_size_in_use();
}

void BatchSizer::note_out_of_memory() {
  update_file([&](BatchSizes& sizes) { sizes.note_out_of_memory(size_in_use_); });
}

void BatchSizer::update_file(const std::function<void(BatchSizes&)>& change) {
  update_batch_sizes(context_, [&](BatchSizes& sizes) {
    if (std::exchange(sizes.trainer, key_) != key_) sizes.too_large = 0;
    change(sizes);
  });
}

}  // namespace ckpt::internal
