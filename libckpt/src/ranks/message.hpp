#pragma once

#include <exception>
#include <functional>
#include <string>

#include "ckpt/value.hpp"

// What ranks send each other: trees without tensors, and errors.
namespace ckpt::internal {

std::string pack(const Value& message);
Value unpack(std::string_view bytes);

Value failure_of(const std::exception_ptr& thrown);

// Returns any other message as it is.
const Value& throw_if_failure(const Value& message);

// For the messages of all ranks. The error names the first that failed, unless it is rank 0.
void throw_first_failure(const List& messages);

// What `action` returns, or its failure. Then `thrown` holds the exception itself.
Value outcome_of(const std::function<Value()>& action, std::exception_ptr& thrown);

}  // namespace ckpt::internal
