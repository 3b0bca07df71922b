#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "base/scope_exit.hpp"
#include "ckpt/manager.hpp"
#include "save/mirroring.hpp"
#include "store/writer.hpp"

namespace ckpt::internal {

// Lets the training thread, the save in the background and the health monitor use one StoreWriter. Only the
// leader opens the store. On other ranks there is no writer, and only the calls marked "any rank" are
// allowed.
//
// Invariant: the lock covers making a checkpoint's folder, committing it and pruning, but never the writing
// of its data. Between start_save() and end_save() only the save itself changes the catalog.
class Publisher {
 public:
  Publisher(const Context& context, const Options& options, bool is_leader, WriterKind kind,
            const Mirroring* mirroring);

  // Runs `action` with exclusive use of the writer. No save may be under way on another thread.
  template <typename Action>
  auto with_writer(Action action) {
    const std::scoped_lock guard(mutex_);
    const ScopeExit policy_may_have_changed([this] { note_policy(); });
    return action(*writer_);
  }

  // Runs `action` now, or else as soon as the save under way has committed or failed, before the prune that
  // follows.
  void when_idle(std::function<void(StoreWriter&)> action);

  // Any rank. These two bracket a save.
  void start_save();
  void end_save() noexcept;
  bool is_saving() const { return is_saving_; }  // Any thread.

  // Any rank. Prunes and warns if the disk lacks room for a save whose tensors have `raw_bytes`, or 0 if that
  // is not known. `may_link` says that it may share files with the last minor checkpoint.
  void check_room(std::uint64_t raw_bytes, bool may_link);

  // Any rank. After that save has found the disk full, prunes as if nothing of it could be compressed or
  // shared. Returns whether that freed anything.
  bool make_room_for_raw_size();

  // If the hosts share no disk, the folder of a save by all ranks is in .parts, and commit() only hands it to
  // the mirror.
  Manifest begin(const Metadata& metadata);
  Path folder_of(const Manifest& manifest) const;
  void give_up(const Manifest& manifest);
  // `fill` writes the folder's files durably and enters them in the manifest. It runs without the lock. If it
  // throws, the folder is removed.
  using Fill = std::function<void(const Path& folder, Manifest& manifest)>;
  void commit(Manifest& manifest, const Fill& fill);
  void after_commit(const std::string& id);

  // Any rank and any thread. Reads the policy again, and returns whether the disk is nearly full.
  bool check_store();

  // Any rank and any thread. The value is from the policy as it was last read, and 0 on other ranks.
  std::int64_t major_every() const { return major_every_; }

 private:
  bool is_in_parts(const Metadata& metadata) const;

  // These need the lock.
  void note_policy() { major_every_ = writer_->policy().major_every.value_or(0); }
  void note_size_of(const Item& checkpoint);
  void scale_expected_size(std::uint64_t raw_bytes);
  std::uint64_t expected_new_bytes() const;
  void run_deferred() noexcept;
  bool check_disk();

  const Context& context_;
  const Mirroring* mirroring_;
  bool watches_disk_;
  std::atomic<std::int64_t> major_every_ = 0;

  std::mutex mutex_;  // Guards the fields below.
  std::optional<StoreWriter> writer_;
  std::atomic<bool> is_saving_ = false;  // It may be read without the lock.
  std::vector<std::function<void(StoreWriter&)>> deferred_;
  std::uint64_t expected_bytes_ = 0;  // The size on disk of a checkpoint whose tensors have `raw_bytes_`.
  std::uint64_t raw_bytes_ = 0;
  std::uint64_t linked_bytes_ = 0;  // How much of the last minor checkpoint was linked and not written.
  bool may_link_ = true;
  bool disk_low_ = false;
};

}  // namespace ckpt::internal
