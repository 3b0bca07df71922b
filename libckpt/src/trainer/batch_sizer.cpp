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
  const std::int64_t before = last_slice_size();
  if (before <= 1) return;
  size_ = (before + 1) / 2;
  const std::string message = fmt::format("micro-batches go from {} to {}: {}", before, size_, cause);
  log_.warn("{}", message);
  log_.event("micro-batch reduced", message);
  note_size_in_use();
}

void BatchSizer::halve_after_out_of_memory() {
  const auto lower_ceiling = [size = last_slice_size()](BatchSizes& sizes) {
    if (sizes.ceiling == 0 || size < sizes.ceiling) sizes.ceiling = size;
  };
  claim(stored_);
  lower_ceiling(stored_);
  update_file(lower_ceiling);
  halve("out of memory");
}

// The size is found by halving the full size again, because doubling would not restore an odd size.
std::optional<std::int64_t> BatchSizer::larger_size() const {
  if (!is_reduced()) return std::nullopt;
  std::int64_t size = full_size();
  if (size <= size_) return std::nullopt;
  while ((size + 1) / 2 > size_) size = (size + 1) / 2;
  const auto rules_out = [&](std::int64_t failed) { return failed > 0 && size >= failed; };
  if (stored_.trainer == key_ && (rules_out(stored_.too_large) || rules_out(stored_.ceiling)))
    return std::nullopt;
  return size;
}

std::int64_t BatchSizer::full_size() const {
  return requested_ > 0 && largest_batch_ > 0 ? std::min(requested_, largest_batch_)
                                              : std::max(requested_, largest_batch_);
}

void BatchSizer::grow() {
  const std::optional<std::int64_t> size = larger_size();
  if (!size) return;
  const std::string message =
      fmt::format("micro-batches go from {} to {}: memory has room again", size_, *size);
  size_ = *size == full_size() ? requested_ : *size;
  log_.warn("{}", message);
  log_.event("micro-batch raised", message);
  note_size_in_use();
}

void BatchSizer::note_out_of_memory() {
  update_file([&](BatchSizes& sizes) { sizes.note_out_of_memory(size_in_use_); });
}

void BatchSizer::claim(BatchSizes& sizes) const {
  if (std::exchange(sizes.trainer, key_) != key_) sizes.too_large = sizes.ceiling = 0;
}

void BatchSizer::update_file(const std::function<void(BatchSizes&)>& change) {
  update_batch_sizes(context_, [&](BatchSizes& sizes) {
    claim(sizes);
    change(sizes);
  });
}

}  // namespace ckpt::internal
