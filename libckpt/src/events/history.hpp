#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "events/events.hpp"

namespace ckpt::internal {

struct Point {
  std::int64_t step;
  double value;
};

// The measurements that one start of a trainer logged.
struct Attempt {
  std::int64_t from_step = 0;
  std::int64_t live_until = -1;  // Steps after this one were lost in a crash or rolled back.
  double run_seconds = 0;
  double saving_seconds = 0;
  std::vector<Point> loss{};
  std::vector<Point> step_seconds{};
  std::map<std::string, std::vector<Point>> metrics{};
  std::map<std::string, std::vector<Point>> memory{};  // In bytes, keyed by names such as "RAM" or "GPU 0".
  std::map<std::string, std::vector<Point>> temperature{};
};

// Reconstructs a run from its events: the attempts, and which of their steps led to the present state.
class History {
 public:
  void add(const std::vector<Json>& events);

  const std::vector<Attempt>& attempts() const { return attempts_; }
  std::vector<Point> live_loss() const;

 private:
  struct Place {
    std::size_t attempt;
    std::int64_t step;
  };

  void add_one(const Json& event);
  void add_readings(const Json& event, std::int64_t step);
  std::optional<Place> place_of(const Json& event) const;

  std::vector<Attempt> attempts_;
  std::vector<std::optional<Place>> parents_;  // Where each attempt resumed from.
  std::map<std::string, std::size_t> savers_;  // The attempt that saved each checkpoint, by id.
  std::optional<Place> rolled_back_to_;        // The target of a rollback, until training goes on.
};

}  // namespace ckpt::internal
