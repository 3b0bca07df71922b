#include "pipeline/slice_stream.hpp"

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <utility>

#include "base/parallel.hpp"
#include "formats/native/chunk_codec.hpp"
#include "formats/tree/layout.hpp"

namespace ckpt::internal {
namespace {

// Two buffers are being copied at any time, and one more evens out the workers' pace. The others hold a chunk
// for each worker.
std::size_t buffers_for(std::size_t workers) {
  return std::clamp<std::size_t>(3 + workers * chunk_bytes / buffer_bytes, 4, 8);
}

bool needs_buffer(const Slice& slice) { return !slice.packed && slice.tensor->data; }

}  // namespace

// Holds the state of one run(). A batch is the consecutive slices that share one filling of a buffer.
class SliceStream::Ring {
 public:
  Ring(SliceStream& stream, std::span<Slice> slices, Direction direction, std::size_t workers,
       const Work& work)
      : stream_(stream), slices_(slices), direction_(direction), size_(buffers_for(workers)), work_(work) {
    stream.buffers_.resize(std::max(stream.buffers_.size(), size_));
    for (std::size_t first = 0; first < slices.size();) first = add_batch(first);
  }

  // Runs on each helper thread, until there are no more jobs or one has failed.
  void help(std::size_t worker) {
    std::unique_lock guard(mutex_);
    while (true) {
      has_job_.wait(guard,
                    [this] { return failure_ || next_job_ < open_jobs_ || next_job_ == jobs_.size(); });
      if (failure_ || next_job_ == jobs_.size()) return;
      do_next_job(guard, worker);
    }
  }

  // Runs on the calling thread. If that is alone, it does the jobs too.
  void lead(bool is_alone) {
    is_alone_ = is_alone;
    try {
      // The trainer may have queued work on other streams, which must finish before the copies start.
      for (const auto& device : devices_) device->synchronize();
      direction_ == Direction::out_of_tensor ? fill_buffers() : empty_buffers();
    } catch (...) {
      const std::scoped_lock guard(mutex_);
      note_failure();
    }
  }

  // Called once the helpers have ended.
  void throw_failure() const {
    if (!failure_) return;
    try {
      for (const auto& device : devices_) device->synchronize();
    } catch (...) {
      // Ignored: the first failure says more.
    }
    std::rethrow_exception(failure_);
  }

 private:
  struct Batch {
    Job slices;
    std::size_t end_job = 0;
    std::size_t jobs_left = 0;
  };

  // Returns the first slice after the batch.
  std::size_t add_batch(std::size_t first) {
    std::size_t end = first, used = 0;
    for (; end < slices_.size(); ++end) {
      Slice& slice = slices_[end];
      if (!needs_buffer(slice)) continue;
      if (used > 0 && used + bytes_to_keep_together(slice) > buffer_bytes) break;
      slice.buffer = batches_.size() % size_;
      slice.packed = stream_.buffers_[slice.buffer].reserve(buffer_bytes, pinner_.get()) + used;
      used += slice.size;
    }
    const std::size_t first_job = jobs_.size();
    for (const Job job : jobs_for(slices_.subspan(first, end - first)))
      jobs_.emplace_back(Job{first + job.first, first + job.end}, batches_.size());
    batches_.push_back({{first, end}, jobs_.size(), jobs_.size() - first_job});
    return end;
  }

  void note_failure() {
    if (!failure_) failure_ = std::current_exception();
    has_job_.notify_all();
    has_finished_batch_.notify_one();
  }

  void do_next_job(std::unique_lock<std::mutex>& guard, std::size_t worker) {
    const auto [job, batch] = jobs_[next_job_++];
    guard.unlock();
    try {
      if (direction_ == Direction::out_of_tensor) copy_host_slices(job.of(slices_), direction_);
      work_(job, worker);
      if (direction_ == Direction::into_tensor) copy_host_slices(job.of(slices_), direction_);
    } catch (...) {
      guard.lock();
      return note_failure();
    }
    guard.lock();
    if (--batches_[batch].jobs_left == 0) has_finished_batch_.notify_one();
  }

  // Lets the workers take the jobs of the batches before `end`.
  void open_before(std::size_t end) {
    const std::scoped_lock guard(mutex_);
    open_jobs_ = batches_[std::min(end, batches_.size()) - 1].end_job;
    has_job_.notify_all();
  }

  void wait_for_jobs(std::size_t batch) {
    std::unique_lock guard(mutex_);
    const auto is_over = [&] { return failure_ || batches_[batch].jobs_left == 0; };
    while (is_alone_ && !is_over()) do_next_job(guard, 0);
    has_finished_batch_.wait(guard, is_over);
    if (failure_) std::rethrow_exception(failure_);
  }

  // Starts a batch's copies, and only then waits for those of the batch before, so that the device is never
  // idle in between.
  void start_copies(std::size_t batch, CopyMarks& under_way) {
    CopyMarks started = stream_.transfer_.start_device_copies(batches_[batch].slices.of(slices_), direction_);
    wait_for_copies(std::exchange(under_way, std::move(started)));
  }

  void fill_buffers() {
    CopyMarks under_way;
    for (std::size_t batch = 0; batch < batches_.size(); ++batch) {
      if (batch >= size_) wait_for_jobs(batch - size_);
      start_copies(batch, under_way);
      if (batch > 0) open_before(batch);
    }
    wait_for_copies(under_way);
    open_before(batches_.size());
    for (std::size_t batch = 0; batch < batches_.size(); ++batch) wait_for_jobs(batch);
  }

  void empty_buffers() {
    CopyMarks under_way;
    open_before(size_);
    for (std::size_t batch = 0; batch < batches_.size(); ++batch) {
      wait_for_jobs(batch);
      start_copies(batch, under_way);
      open_before(batch + size_);
    }
    wait_for_copies(under_way);
  }

  SliceStream& stream_;
  std::span<Slice> slices_;
  Direction direction_;
  std::size_t size_;  // The number of buffers in use.
  const Work& work_;
  Devices devices_ = devices_of(slices_);
  std::shared_ptr<Device> pinner_ = devices_.empty() ? nullptr : devices_[0];
  std::vector<std::pair<Job, std::size_t>> jobs_;  // Each with the number of its batch.
  bool is_alone_ = true;

  std::mutex mutex_;  // Guards the fields below.
  std::condition_variable has_job_;
  std::condition_variable has_finished_batch_;
  std::vector<Batch> batches_;
  std::size_t next_job_ = 0;
  std::size_t open_jobs_ = 0;
  std::exception_ptr failure_;
};

void SliceStream::run(std::span<Slice> slices, Direction direction, std::size_t workers, const Work& work) {
  for (Slice& slice : slices) {
    if (needs_buffer(slice) && !slice.tensor->device && is_row_major(*slice.tensor))
      slice.packed = static_cast<std::byte*>(slice.tensor->data) + slice.offset;
  }
  if (std::ranges::none_of(slices, needs_buffer)) {
    const std::vector<Job> jobs = jobs_for(slices);
    return parallel_for(jobs.size(), workers,
                        [&](std::size_t job, std::size_t worker) { work(jobs[job], worker); });
  }
  Ring ring(*this, slices, direction, workers, work);
  run_with_helpers(
      workers > 1 ? std::min(workers, slices.size()) : 0, [&](std::size_t helper) { ring.help(helper); },
      [&](std::size_t helpers) { ring.lead(helpers == 0); });
  ring.throw_failure();
}

}  // namespace ckpt::internal
