#pragma once

#include <optional>

#include "formats/foreign/foreign_file.hpp"
#include "formats/pt/pickle.hpp"

// From a pickle's nodes to a state tree.
namespace ckpt::internal {

// What stands for an object of an unknown class: a map with `class`, and any of `arguments`, `state`,
// `items` and `entries`.
inline constexpr const char* object_tag = "pickle.object";

// What stands for a class or a function itself: its name.
inline constexpr const char* global_tag = "pickle.global";

// The result of calling `name`, with all of it turned into values already.
struct PickledCall {
  std::string name;
  List arguments{};
  std::optional<Value> state{};
  List items{};
  std::optional<Value> entries{};  // as dict_of gives them
};

// Finds the bytes of a storage by its key. Its length is that of the pickle's claim.
using FindStorage = std::function<Source(const std::string& key, std::uint64_t bytes)>;

// Tensors are added to `file`.
Value unpickle(const Pickle& pickle, const FindStorage& find_storage, ForeignFile& file);

// Each gives nothing for a name that it does not know, and throws if the arguments are not as usual.
std::optional<Value> python_value_of(const PickledCall& call);
std::optional<Value> numpy_value_of(const PickledCall& call, ForeignFile& file);
std::optional<Value> torch_value_of(const PickledCall& call, ForeignFile& file);

// For "torch.FloatStorage" and its like.
std::optional<DType> dtype_of_storage(std::string_view type);
std::optional<std::string> storage_of_dtype(DType dtype);

// A map, or for other keys than text and integers a tagged list of pairs.
Value dict_of(List pairs);

// For NumPy's "<f4" and its like.
std::optional<DType> dtype_of_descriptor(std::string_view descriptor);

// These throw ErrorCode::mismatch if the value is not as they expect.
const Value& argument_of(const List& arguments, std::size_t position);

// The items of a list or a tuple, and the numbers in one.
const List& sequence_of(const Value& value);
Shape shape_of(const Value& value);

// What a tagged node holds, if it has this tag; else throws.
const Value& untagged(const Value& value, std::string_view tag);

}  // namespace ckpt::internal
