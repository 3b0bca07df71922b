#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "ckpt/dtype.hpp"
#include "ckpt/error.hpp"

namespace ckpt {

class Device;
class Value;

using Shape = std::vector<std::int64_t>;
using Bytes = std::vector<std::byte>;
using Hash128 = std::array<std::uint64_t, 2>;  // low half first
using Key = std::variant<std::int64_t, std::string>;

// Where a view lies in a larger tensor, of which other ranks hold the rest.
struct Shard {
  Shape whole{};
  Shape offset{};

  // Where several ranks hold this same box: how many, and which of them this is. They take turns to write.
  // A negative `copy` leaves that to the others.
  int copies = 1;
  int copy = 0;

  bool operator==(const Shard&) const = default;
};

// A tensor in memory. Copies share the elements. Two views of the same elements, in the same shape, are
// tied, and are stored once.
struct TensorView {
  void* data = nullptr;  // the first element
  DType dtype = DType::float32;
  Shape shape{};
  Shape strides{};                   // in elements, not negative; empty means row-major
  std::shared_ptr<Device> device{};  // empty means host memory
  std::shared_ptr<void> owner{};     // keeps `data` alive; optional

  // With neither, every rank holds the same values, and they are stored once.
  std::optional<Shard> shard{};
  bool per_rank = false;

  // It changes only between Manager::before_update() and after_step(), so Options::overlap may copy it late.
  bool steady = false;

  const Shape& whole_shape() const { return shard ? shard->whole : shape; }
  bool operator==(const TensorView&) const = default;
};

// A tensor in a checkpoint, not yet read. Tied tensors have the same id.
struct SavedTensor {
  std::size_t id = 0;
  DType dtype = DType::float32;
  Shape shape{};
  Hash128 hash{};  // of the content

  bool operator==(const SavedTensor&) const = default;
};

// Keeps its entries in the order in which they were first set.
class Map {
 public:
  using Entry = std::pair<Key, Value>;

  Map();
  Map(std::initializer_list<Entry> entries);

  void reserve(std::size_t size);
  void set(Key key, Value value);
  const Value* find(const Key& key) const;  // null if absent
  const Value& at(const Key& key) const;    // throws ErrorCode::mismatch if absent

  std::size_t size() const;
  const Entry* begin() const;
  const Entry* end() const;
  bool operator==(const Map& other) const;

 private:
  std::size_t slot_of(const Key& key) const;

  std::vector<Entry> entries_;
  std::vector<std::uint32_t> slots_;  // a hash table of positions, from 1; a small map has none
};

using List = std::vector<Value>;

struct Tuple {
  List items;
  bool operator==(const Tuple& other) const;
};

// Any other type, as a name and plain data. Nothing is ever looked up or run by that name.
class Tagged {
 public:
  Tagged(std::string tag, Value value);
  const std::string& tag() const { return tag_; }
  const Value& value() const { return *value_; }
  bool operator==(const Tagged& other) const;

 private:
  std::string tag_;
  std::shared_ptr<const Value> value_;
};

// A node of the state tree. The default is none.
class Value {
 public:
  using Node = std::variant<std::monostate, bool, std::int64_t, double, std::string, Bytes, List, Tuple, Map,
                            Tagged, TensorView, SavedTensor>;

  Value() = default;
  template <std::integral T>
    requires(!std::same_as<T, bool>)
  Value(T number) : node_(static_cast<std::int64_t>(number)) {}
  template <std::same_as<bool> T>
  Value(T flag) : node_(flag) {}
  Value(double number) : node_(number) {}
  Value(const char* text) : node_(std::string(text)) {}
  Value(std::string text) : node_(std::move(text)) {}
  Value(Bytes bytes) : node_(std::move(bytes)) {}
  Value(List list) : node_(std::move(list)) {}
  Value(Tuple tuple) : node_(std::move(tuple)) {}
  Value(Map map) : node_(std::move(map)) {}
  Value(Tagged tagged) : node_(std::move(tagged)) {}
  Value(TensorView tensor) : node_(std::move(tensor)) {}
  Value(SavedTensor tensor) : node_(std::move(tensor)) {}

  const Node& node() const { return node_; }
  bool is_none() const { return node_.index() == 0; }

  // Null if this node is no T.
  template <typename T>
  const T* get_if() const {
    return std::get_if<T>(&node_);
  }

  // Throws ErrorCode::mismatch if this node is no T.
  template <typename T>
  const T& as() const {
    if (const T* value = get_if<T>()) return *value;
    throw_unexpected_type();
  }

  // Floats compare by their bits, so NaN equals itself.
  bool operator==(const Value& other) const;

 private:
  [[noreturn]] void throw_unexpected_type() const;

  Node node_;
};

// Short text for messages, such as `0.5`, `"adam"`, `float32[3, 4]` or `a map of 2`.
std::string describe(const Value& value);
std::string to_string(const Key& key);

}  // namespace ckpt
