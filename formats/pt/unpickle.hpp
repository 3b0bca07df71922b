#pragma once

#include <optional>

#include "formats/foreign/foreign_file.hpp"
#include "formats/pt/pickle.hpp"

// These functions convert a pickle's nodes to a state tree.
namespace ckpt::internal {

// The tag of the placeholder for an object of an unknown class. It holds a map with `class`, and with any of
// `arguments`, `state`, `items` and `entries`.
inline constexpr const char* object_tag = "pickle.object";

// The tag of the placeholder for a class or a function itself. It holds the name.
inline constexpr const char* global_tag = "pickle.global";

// An object that the pickle would create by calling `name`. All of its parts are already converted to values.
struct PickledCall {
  std::string name;
  List arguments{};
  std::optional<Value> state{};
  List items{};
  std::optional<Value> entries{};  // as dict_of gives them
};

// Finds the bytes of a storage by its key. `bytes` is the size that the pickle claims for it.
using FindStorage = std::function<Source(const std::string& key, std::uint64_t bytes)>;

// Returns the pickle's root as a tree, and adds its tensors to `file`.
Value unpickle(const Pickle& pickle, const FindStorage& find_storage, ForeignFile& file);

// Each of these converts the calls of one library. It returns nullopt for a name that it does not know, and
// throws if the arguments are not the usual ones.
std::optional<Value> python_value_of(const PickledCall& call);
std::optional<Value> numpy_value_of(const PickledCall& call, ForeignFile& file);
std::optional<Value> torch_value_of(const PickledCall& call, ForeignFile& file);

// These convert between a dtype and its storage class. dtype_of_storage() takes a full name such as
// "torch.FloatStorage", and storage_of_dtype() returns the name without "torch.".
std::optional<DType> dtype_of_storage(std::string_view type);
std::optional<std::string> storage_of_dtype(DType dtype);

// Returns a map if all keys are text or integers, and otherwise the list of pairs, tagged "python.dict".
Value dict_of(List pairs);

// Returns the dtype for a NumPy descriptor such as "<f4".
std::optional<DType> dtype_of_descriptor(std::string_view descriptor);

// This function and those below throw ErrorCode::mismatch if the value does not have the expected form.
const Value& argument_of(const List& arguments, std::size_t position);

// sequence_of() returns the items of a list or a tuple, and shape_of() returns them as integers.
const List& sequence_of(const Value& value);
Shape shape_of(const Value& value);

// Returns the value inside a node that must have this tag.
const Value& untagged(const Value& value, std::string_view tag);

}  // namespace ckpt::internal
