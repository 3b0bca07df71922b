#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <future>
#include <optional>
#include <string>
#include <vector>

#include "pipeline/snapshot.hpp"
#include "pipeline/transfer.hpp"

namespace ckpt::internal {

// A framework's own check for changes during a late copy.
struct ChangeWatch {
  std::function<std::optional<std::string>()> find_changed{};  // Returns the path of a changed tensor.
  bool is_thread_safe = true;  // If false, only the training thread may call or destroy that function.
};

// Copies a snapshot's steady tensors (see TensorView::steady) into staging memory while training goes on. The
// constructor copies the other tensors before it returns.
//
// Invariant: this object holds the only references to the live tensors, and does not change the snapshot
// after its constructor. So another thread may write the snapshot as soon as the copy has ended.
class LateCopy {
 public:
  // How much of a packed host tensor is compared with its copy.
  enum class Compare : std::uint8_t { samples, all_bytes };

  // The snapshot must live until finish() has returned.
  LateCopy(Snapshot& snapshot, Staging& staging, Transfer& transfer, std::size_t workers);

  // Any thread may call these two at any time.
  bool uses_devices() const { return uses_devices_; }
  void wait_for_host() const;

  // Waits for the copy, and releases the live tensors. If a tensor is found to have changed during the copy,
  // returns its path. It is called once.
  std::optional<std::string> finish(Compare compare);

 private:
  const TensorView* find_changed(Compare compare) const;

  const Snapshot& snapshot_;
  std::vector<TensorView> live_;  // In the order of the snapshot's tensors.
  std::vector<Slice> on_host_;

  // A sample is the checksum of a few places in a slice of a packed host tensor. Samples detect most of the
  // writes that a framework's version counter misses, also those that end before the slice is copied.
  std::vector<Slice> sampled_;
  std::vector<std::uint64_t> samples_;         // Of the live tensors, when the copy began.
  std::vector<std::uint64_t> copied_samples_;  // Of the copy, once that has ended.

  Devices devices_;
  bool uses_devices_ = false;
  std::shared_future<void> host_copy_;
};

}  // namespace ckpt::internal
