#pragma once

#include <vector>

#include "formats/native/sealed_json.hpp"
#include "store/context.hpp"

// events.jsonl. Nothing depends on it being written, or on what it holds being well formed.
namespace ckpt::internal {

Json new_event(std::string_view name, Timestamp time);

// Thins the file when it grows past its limit.
void append_events(const Context& context, const std::vector<Json>& events) noexcept;

// These give "", or nothing, for a field that is absent or of another type.
std::string text_in(const Json& event, const char* field);
std::optional<double> number_in(const Json& event, const char* field);
std::optional<std::int64_t> step_in(const Json& event);

class EventReader {
 public:
  // Of what is there already, it reads only the last `backlog` bytes.
  explicit EventReader(Context context, std::uint64_t backlog = std::uint64_t{32} << 20);

  // The events that are new since the last call, in the order of their times, also across a thinning.
  std::vector<Json> next();

 private:
  std::string unread_text();

  Context context_;
  std::uint64_t offset_ = 0;
  std::string last_read_;  // the bytes before `offset_`, by which the place is found again
};

}  // namespace ckpt::internal
