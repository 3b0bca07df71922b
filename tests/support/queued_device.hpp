#pragma once

#include <atomic>
#include <cstring>
#include <deque>
#include <functional>
#include <thread>

#include "ckpt/device.hpp"

// Host memory that behaves as a device's: a copy happens only once it is waited for. So a byte that is used
// too early, or a buffer that is filled again too early, gives a wrong result.
class QueuedDevice final : public ckpt::Device {
 public:
  // Without events, it is a Device as release 0.1.0 knew them.
  explicit QueuedDevice(bool has_events = true) : has_events_(has_events) {}

  std::string name() const override { return "queued"; }
  void copy_to_host(void* host, const void* device, std::size_t bytes) override { add(host, device, bytes); }
  void copy_to_device(void* device, const void* host, std::size_t bytes) override {
    add(device, host, bytes);
  }

  void synchronize() override {
    ++synchronizations;
    run_until(copies);
  }

  std::function<void()> mark_copies() override {
    if (!has_events_) return Device::mark_copies();
    return [this, end = copies] { run_until(end); };
  }

  std::size_t queued() const { return queue_.size(); }

  std::function<void()> before_each_copy = [] {};
  std::size_t copies = 0;
  std::size_t moved_bytes = 0;
  std::size_t synchronizations = 0;
  std::atomic<int> foreign_calls = 0;

 private:
  void add(void* to, const void* from, std::size_t bytes) {
    foreign_calls += std::this_thread::get_id() != thread_ ? 1 : 0;
    ++copies;
    moved_bytes += bytes;
    queue_.emplace_back([=] { std::memcpy(to, from, bytes); });
  }

  void run_until(std::size_t end) {
    foreign_calls += std::this_thread::get_id() != thread_ ? 1 : 0;
    while (copies - queue_.size() < end) {
      before_each_copy();
      queue_.front()();
      queue_.pop_front();
    }
  }

  bool has_events_;
  std::thread::id thread_ = std::this_thread::get_id();
  std::deque<std::function<void()>> queue_;
};
