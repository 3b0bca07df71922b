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

// Says where a view lies in a larger tensor, the rest of which other ranks hold.
struct Shard {
  Shape whole{};   // the shape of the larger tensor
  Shape offset{};  // the coordinates of the view's first element in it

  // If several ranks hold this same shard, `copies` is their number and `copy` is this rank's index among
  // them. Only one of them writes it, and different tensors fall to different ranks. A rank with a negative
  // `copy` leaves the writing to the others.
  int copies = 1;
  int copy = 0;

  bool operator==(const Shard&) const = default;
};

// Describes a tensor in memory. Copying a view does not copy the elements. Two views of the same elements in
// the same shape are tied, and a checkpoint stores them once.
struct TensorView {
  void* data = nullptr;  // the first element
  DType dtype = DType::float32;
  Shape shape{};
  Shape strides{};                   // in elements, not negative; empty means row-major
  std::shared_ptr<Device> device{};  // empty means host memory
  std::shared_ptr<void> owner{};     // keeps `data` alive; optional

  // With several ranks, set `shard` if this view is a part of a larger tensor, or `per_rank` if each rank has
  // values of its own. If neither is set, every rank must hold the same values, and they are stored once.
  std::optional<Shard> shard{};
  bool per_rank = false;

  // Set this if the tensor changes only between Manager::before_update() and after_step(). Options::overlap
  // may then copy it during the next step's forward and backward passes.
  bool steady = false;

  const Shape& whole_shape() const { return shard ? shard->whole : shape; }
  bool operator==(const TensorView&) const = default;
};

// Refers to a tensor in a checkpoint, whose elements have not been read. Tied tensors have the same id.
struct SavedTensor {
  std::size_t id = 0;
  DType dtype = DType::float32;
  Shape shape{};
  Hash128 hash{};  // of the content

  bool operator==(const SavedTensor&) const = default;
};

// A map from keys to nodes of the state tree. Each key occurs once, and the entries stay in the order in
// which their keys were first set.
class Map {
 public:
  using Entry = std::pair<Key, Value>;

  Map();
  Map(std::initializer_list<Entry> entries);

  void reserve(std::size_t size);
  void set(Key key, Value value);
  const Value* find(const Key& key) const;  // returns null if the key is absent
  const Value& at(const Key& key) const;    // throws ErrorCode::mismatch if the key is absent

  std::size_t size() const;
  const Entry* begin() const;
  const Entry* end() const;
  bool operator==(const Map& other) const;

 private:
  std::size_t slot_of(const Key& key) const;

  std::vector<Entry> entries_;

  // An open-addressing hash table of positions in `entries_`, counted from 1 so that 0 marks a free slot. A
  // small map has no table, and is searched linearly.
  std::vector<std::uint32_t> slots_;
};

using List = std::vector<Value>;

struct Tuple {
  List items;
  bool operator==(const Tuple& other) const;
};

// Holds a value of any other type, as the type's name and plain data. The name is only a label: no code is
// ever looked up or run by it.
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

// A node of the state tree, which is what a checkpoint stores. A default-constructed Value is none.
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

  // Returns null if this node does not hold a T.
  template <typename T>
  const T* get_if() const {
    return std::get_if<T>(&node_);
  }

  // Throws ErrorCode::mismatch if this node does not hold a T.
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

// Returns a short description for messages, such as `0.5`, `"adam"`, `float32[3, 4]` or `a map of 2`.
std::string describe(const Value& value);
std::string to_string(const Key& key);

namespace internal {

// Returns the list, tuple or map that a node tagged "ckpt.packed" holds. Any other node is returned as it is,
// and so is one that holds more nodes than a tree may have.
Value unpacked(const Value& value);

}  // namespace internal

}  // namespace ckpt
