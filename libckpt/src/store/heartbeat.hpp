#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/context.hpp"

// A running trainer and other processes communicate through the files in the store's .trainer folder. Each
// file is written atomically. None is synced, because they mean nothing once that trainer is gone.
namespace ckpt::internal {

inline constexpr double usual_heartbeat_seconds = 1;

// What one rank of a running trainer last said about itself.
struct Heartbeat {
  std::string token{};  // It is new for each Manager.
  Host host{};
  std::int64_t pid = 0;
  std::int64_t rank = 0;
  std::int64_t beat = 0;     // This counts the heartbeats, so that a reader needs no clock.
  std::int64_t step = 0;     // The last finished step, or the one that was resumed.
  bool has_stepped = false;  // A step has finished since the start or the last resume.
  bool is_busy = false;      // It is saving, resuming, or waiting for the mirror.
  std::int64_t work = 0;     // This rises while such work gets further.
  std::int64_t saves = 0;
  std::int64_t idle_milliseconds = 0;  // Since `step` or `work` last changed.
};

// A request from `ckpt save` to the running trainer.
struct SaveOrder {
  std::string name{};
  std::string token{};  // That of the heartbeat, so that a later trainer does not obey an old order.
  bool major = false;
  bool stop = false;
};

// One of the two fields is empty.
struct SaveAnswer {
  std::string id{};
  std::string error{};
};

// Makes the folder if it is missing, but never the run's directory.
void write_heartbeat(const Context& context, const Heartbeat& heartbeat);

// These skip a file that can't be read. The first returns rank 0's.
std::optional<Heartbeat> read_heartbeat(const Context& context);
std::vector<Heartbeat> read_heartbeats(const Context& context);

// Returns when rank 0's heartbeat was written, by the file system's clock.
std::optional<Timestamp> heartbeat_time(const Context& context);

// Removes that rank's heartbeat. Rank 0 also removes what earlier trainers have left, and then the folder if
// it is empty. A failure is ignored.
void clear_heartbeat(const Context& context, std::int64_t rank) noexcept;

// Returns when the order was written, by the file system's clock.
Timestamp write_order(const Context& context, const SaveOrder& order);
std::vector<SaveOrder> read_orders(const Context& context);

void write_answer(const Context& context, const std::string& name, const SaveAnswer& answer);
std::optional<SaveAnswer> read_answer(const Context& context, const std::string& name);

// Removes an order and its answer. A failure is ignored.
void clear_order(const Context& context, const std::string& name) noexcept;

}  // namespace ckpt::internal
