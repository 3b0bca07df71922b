#pragma once

#include <map>

#include "events/events.hpp"

namespace ckpt::internal {

struct Point {
  std::int64_t step;
  double value;
};

// What one start of a trainer logged.
struct Attempt {
  std::int64_t from_step = 0;
  std::int64_t live_until = -1;  // its later steps were lost in a crash, or rolled back
  double run_seconds = 0;
  double saving_seconds = 0;
  std::vector<Point> loss{};
  std::vector<Point> step_seconds{};
  std::map<std::string, std::vector<Point>> metrics{};
  std::map<std::string, std::vector<Point>> memory{};  // in bytes, by "RAM" or "GPU 0"
  std::map<std::string, std::vector<Point>> temperature{};
};

// A run as its events tell it.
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
  std::vector<std::optional<Place>> parents_;  // of each attempt
  std::map<std::string, std::size_t> savers_;  // the attempt that saved each id
  std::optional<Place> rolled_back_to_;        // since the last start
};

}  // namespace ckpt::internal
