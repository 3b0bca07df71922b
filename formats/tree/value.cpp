#include "ckpt/value.hpp"

#include <fmt/ranges.h>

#include <bit>

#include "formats/fail.hpp"
#include "formats/tree/walk.hpp"

namespace ckpt {

Map::Map() = default;

Map::Map(std::initializer_list<Entry> entries) {
  for (const auto& [key, value] : entries) set(key, value);
}

void Map::set(Key key, Value value) {
  const auto [position, is_new] = positions_.try_emplace(key, entries_.size());
  if (is_new) {
    entries_.emplace_back(std::move(key), std::move(value));
  } else {
    entries_[position->second].second = std::move(value);
  }
}

const Value* Map::find(const Key& key) const {
  const auto position = positions_.find(key);
  return position == positions_.end() ? nullptr : &entries_[position->second].second;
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
