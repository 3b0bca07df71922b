#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

#include "mirror/uploader.hpp"

namespace ckpt::internal {

// A Remote's tick throws this to end the call. It is not an Error, so that no handler takes it for a fault of
// the mirror.
struct Cancelled : std::exception {};

// How the last try to catch up has ended.
struct UploadStatus {
  std::int64_t sequence = -1;  // The save with this number had been made when the try began.
  std::string problem{};  // If it is empty, that save and all before it have arrived or were passed over.
  bool is_final = false;  // There will be no further try until something changes.
  bool is_refusal = false;
};

// Runs an Uploader in the background, and tries again after a failure. Any thread may call it.
//
// Invariant: no method but wait() ever waits for the link.
class UploadThread {
 public:
  // `sequence` is that of the last save. If the caller `has_warned` of an outage, the thread does not.
  // `report` is called on the thread, after each try.
  UploadThread(const Link& link, Uploader& uploader, std::int64_t sequence, bool has_warned,
               std::function<void(const UploadStatus&)> report);
  UploadThread(const UploadThread&) = delete;
  UploadThread& operator=(const UploadThread&) = delete;
  ~UploadThread();  // Cuts an upload short.

  void wake(std::int64_t saved_sequence);

  // Waits until a try that begins after this call has a final result. With `once`, a failed try ends the wait
  // too. Returns why some checkpoint has not arrived, or "" if all have.
  std::string wait(double seconds, bool once);

 private:
  void run();
  UploadStatus try_once(std::int64_t sequence, bool is_awaited);
  void warn_of(const UploadStatus& status);
  std::string stamp_of_own_files() const;

  const Link& link_;
  Uploader& uploader_;
  std::function<void(const UploadStatus&)> report_;
  std::atomic<bool> is_stopping_ = false;
  std::string warned_;  // The problem that the thread has last warned of.

  std::mutex mutex_;  // Guards the fields below.
  std::condition_variable changed_;
  std::int64_t sequence_ = 0;
  std::uint64_t asked_ = 1;
  std::uint64_t begun_ = 0;  // The value of `asked_` when the last try began.
  std::uint64_t tried_ = 0;  // The same, for the last try that has ended.
  int waiters_ = 0;
  UploadStatus status_;

  std::thread thread_;  // Declared last, so that it starts when all else is there.
};

}  // namespace ckpt::internal
