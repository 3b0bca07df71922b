#include "ckpt/value.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "formats/fail.hpp"
#include "formats/tree/walk.hpp"

namespace ckpt {

constexpr std::size_t largest_without_table = 8;

Map::Map() = default;

Map::Map(std::initializer_list<Entry> entries) {
  for (const auto& [key, value] : entries) set(key, value);
}

// Returns the slot that holds `key`, or the free slot where it belongs. Open addressing avoids an allocation
// per entry, which matters because a state may have many thousands and is rebuilt for each save.
std::size_t Map::slot_of(const Key& key) const {
  std::size_t slot = (std::hash<Key>()(key) * 0x9E3779B97F4A7C15 >> 32) & (slots_.size() - 1);
  while (slots_[slot] != 0 && entries_[slots_[slot] - 1].first != key)
    slot = (slot + 1) & (slots_.size() - 1);
  return slot;
}

void Map::reserve(std::size_t size) {
  entries_.reserve(size);
  if (size <= largest_without_table || 2 * size <= slots_.size()) return;
  slots_.assign(std::bit_ceil(2 * size), 0);
  for (std::uint32_t position = 0; position < entries_.size(); ++position)
    slots_[slot_of(entries_[position].first)] = position + 1;
}

void Map::set(Key key, Value value) {
  if (entries_.size() >= std::max(slots_.size() / 2, largest_without_table)) reserve(2 * entries_.size());
  if (slots_.empty()) {
    const auto found = std::ranges::find(entries_, key, &Entry::first);
    if (found != entries_.end()) {
      found->second = std::move(value);
      return;
    }
  } else {
    std::uint32_t& position = slots_[slot_of(key)];
    if (position != 0) {
      entries_[position - 1].second = std::move(value);
      return;
    }
    position = static_cast<std::uint32_t>(entries_.size() + 1);
  }
  entries_.emplace_back(std::move(key), std::move(value));
}

const Value* Map::find(const Key& key) const {
  if (slots_.empty()) {
    const auto found = std::ranges::find(entries_, key, &Entry::first);
    return found == entries_.end() ? nullptr : &found->second;
  }
  const std::uint32_t position = slots_[slot_of(key)];
  return position == 0 ? nullptr : &entries_[position - 1].second;
}

const Value& Map::at(const Key& key) const {
  if (const Value* value = find(key)) return *value;
  internal::fail(ErrorCode::mismatch, "there is no entry '{}'", to_string(key));
}

std::size_t Map::size() const { return entries_.size(); }
const Map::Entry* Map::begin() const { return entries_.data(); }
const Map::Entry* Map::end() const { return entries_.data() + entries_.size(); }
bool Map::operator==(const Map& other) const { return entries_ == other.entries_; }

bool Tuple::operator==(const Tuple& other) const { return items == other.items; }

Tagged::Tagged(std::string tag, Value value)
    : tag_(std::move(tag)), value_(std::make_shared<const Value>(std::move(value))) {}

bool Tagged::operator==(const Tagged& other) const { return tag_ == other.tag_ && *value_ == *other.value_; }

bool Value::operator==(const Value& other) const {
  if (get_if<double>() && other.get_if<double>()) {
    return std::bit_cast<std::uint64_t>(as<double>()) == std::bit_cast<std::uint64_t>(other.as<double>());
  }
  return node_ == other.node_;
}

void Value::throw_unexpected_type() const {
  internal::fail(ErrorCode::mismatch, "found {} where another type was expected", describe(*this));
}

std::string describe(const Value& value) {
  const auto tensor = [](const auto& it) {
    return fmt::format("{}[{}]", name_of(it.dtype), fmt::join(it.shape, ", "));
  };
  const auto text = [](const std::string& it) {
    return it.size() <= 200 ? fmt::format("\"{}\"", it) : fmt::format("a text of {} bytes", it.size());
  };
  return std::visit(internal::Overloaded{
                        [](std::monostate) { return std::string("none"); },
                        [](bool flag) { return std::string(flag ? "true" : "false"); },
                        [](std::int64_t number) { return fmt::format("{}", number); },
                        [](double number) { return fmt::format("{}", number); },
                        text,
                        [](const Bytes& bytes) { return fmt::format("{} bytes", bytes.size()); },
                        [](const List& list) { return fmt::format("a list of {}", list.size()); },
                        [](const Tuple& tuple) { return fmt::format("a tuple of {}", tuple.items.size()); },
                        [](const Map& map) { return fmt::format("a map of {}", map.size()); },
                        [](const Tagged& tagged) { return fmt::format("a {}", tagged.tag()); },
                        [&](const TensorView& view) { return tensor(view); },
                        [&](const SavedTensor& saved) { return tensor(saved); },
                    },
                    value.node());
}

std::string to_string(const Key& key) {
  const auto* text = std::get_if<std::string>(&key);
  return text ? *text : std::to_string(std::get<std::int64_t>(key));
}

}  // namespace ckpt
