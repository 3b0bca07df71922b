#pragma once

#include <memory>
#include <optional>
#include <string>

#include "ckpt/ranks.hpp"
#include "ckpt/value.hpp"

namespace ckpt::internal {

// Carries messages of any size through the ranks' key-value store, under one prefix. Any thread may use it.
// If the store fails, it throws ErrorCode::rank_lost.
class MessageStore {
 public:
  MessageStore(std::shared_ptr<Ranks> ranks, std::string prefix)
      : ranks_(std::move(ranks)), prefix_(std::move(prefix)) {}

  void post(const std::string& key, const Value& message) const;

  // Neither waits for the message. take() also erases it.
  std::optional<Value> peek(const std::string& key) const { return read(key, false); }
  std::optional<Value> take(const std::string& key) const { return read(key, true); }

 private:
  std::optional<Value> read(const std::string& key, bool erase) const;

  std::shared_ptr<Ranks> ranks_;
  std::string prefix_;
};

}  // namespace ckpt::internal
