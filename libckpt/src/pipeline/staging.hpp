#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "pipeline/host_buffer.hpp"
#include "pipeline/transfer.hpp"

namespace ckpt::internal {

// Owns the host memory for a copy of the state, and keeps it from one save to the next.
//
// New memory takes several times as long to fill as memory that has been used, because the kernel must find
// and clear each page. So the memory for the first save is prepared ahead of it. Unless that is pinned, it is
// only on loan until then: the kernel counts it as available, and takes it back if training needs it.
// Invariant: nothing is being prepared from a call of place() until the next call of prepare().
class Staging {
 public:
  // Returns how many more bytes place() would have to allocate.
  std::uint64_t missing_bytes(std::span<const Slice> slices) const;
  // Returns the most slices from the end that have at most `max_bytes`, and need at most `spare_bytes` more.
  std::span<Slice> last_that_fit(std::span<Slice> slices, std::uint64_t max_bytes,
                                 std::uint64_t spare_bytes) const;
  // Points each slice's `packed` into the staging memory, and allocates more if needed.
  void place(std::span<Slice> slices);
  void release();

  // Plans memory for a state of about `bytes`, unless that needs over `spare_bytes` more. No snapshot may be
  // using the memory. If there is a `device`, it pins the memory.
  void prepare(std::uint64_t bytes, std::uint64_t spare_bytes, std::shared_ptr<Device> device);

  // Carries out that plan. Ordinary memory is prepared on a background thread. Only the calling thread may
  // ask a device for pinned memory, so each call takes an equal share of that, given `calls_left` including
  // this one.
  void go_on_preparing(double calls_left);
  bool has_plan() const { return next_planned_ < planned_.size(); }

 private:
  std::uint64_t missing_bytes(const std::vector<std::size_t>& sizes) const;
  void stop_preparing();

  std::vector<HostBuffer> slabs_;
  std::vector<std::size_t> planned_;  // The bytes that each slab is expected to hold.
  std::size_t next_planned_ = 0;
  bool is_on_loan_ = false;
  std::shared_ptr<Device> pinner_;
  std::jthread toucher_;  // Declared last, so that it stops before the slabs are freed.
};

}  // namespace ckpt::internal
