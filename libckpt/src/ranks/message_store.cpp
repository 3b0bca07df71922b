#include "ranks/message_store.hpp"

#include "formats/fail.hpp"
#include "ranks/message.hpp"

namespace ckpt::internal {
namespace {

// c10d's server takes at most 8 MB at a time, so a message is split into parts. Each part starts with a byte
// that says whether another follows.
constexpr std::size_t message_part_bytes = (std::size_t{4} << 20) - 1;
constexpr char more_follows = '+';
constexpr char last_part = '.';

template <typename Action>
auto reach_store(Action action) {
  try {
    return action();
  } catch (const std::runtime_error& error) {
    const std::string_view text = error.what();
    fail(ErrorCode::rank_lost, "the key-value store that connects the ranks can't be reached: {}",
         text.substr(0, text.find('\n')));
  }
}

}  // namespace

// The parts are posted last to first, so that a reader who sees the first finds them all.
void MessageStore::post(const std::string& key, const Value& message) const {
  const std::string bytes = pack(message);
  const std::size_t last = bytes.size() / message_part_bytes;
  for (std::size_t part = last + 1; part-- > 0;) {
    const std::string value = (part == last ? last_part : more_follows) +
                              bytes.substr(part * message_part_bytes, message_part_bytes);
    reach_store([&] { ranks_->set(fmt::format("{}/{}#{}", prefix_, key, part), value); });
  }
}

std::optional<Value> MessageStore::read(const std::string& key, bool erase) const {
  std::string bytes;
  for (std::size_t part = 0;; ++part) {
    const std::string name = fmt::format("{}/{}#{}", prefix_, key, part);
    const std::optional<std::string> value = reach_store([&] { return ranks_->get(name); });
    if (!value || value->empty()) return std::nullopt;
    if (erase) reach_store([&] { ranks_->erase(name); });
    bytes.append(*value, 1);
    if (value->front() == last_part) return unpack(bytes);
  }
}

}  // namespace ckpt::internal
