#pragma once

#include <exception>
#include <functional>
#include <string>

#include "ckpt/value.hpp"

// Ranks send each other trees without tensors, and errors.
namespace ckpt::internal {

std::string pack(const Value& message);
Value unpack(std::string_view bytes);

// Turns an exception into a message, so that another rank can throw it as an Error.
Value failure_of(const std::exception_ptr& thrown);

// Throws the Error that a failure stands for, and returns any other message as it is.
const Value& throw_if_failure(const Value& message);

// Takes the messages of all ranks, and throws the first failure. The error names its rank, unless that is 0.
void throw_first_failure(const List& messages);

// The result of an action, held back so that the other ranks can be told before it is thrown.
struct Outcome {
  Value message;  // What the action returned, or its failure.
  std::exception_ptr thrown{};

  void rethrow() const {
    if (thrown) std::rethrow_exception(thrown);
  }
};

Outcome outcome_of(const std::function<Value()>& action);

}  // namespace ckpt::internal
