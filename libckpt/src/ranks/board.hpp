#pragma once

#include <memory>
#include <optional>
#include <string>

#include "ckpt/ranks.hpp"
#include "ckpt/value.hpp"

namespace ckpt::internal {

// Messages of any size in the ranks' store, under one prefix. Safe for many threads. If the store fails,
// it throws ErrorCode::rank_lost.
class Board {
 public:
  Board(std::shared_ptr<Ranks> ranks, std::string prefix)
      : ranks_(std::move(ranks)), prefix_(std::move(prefix)) {}

  void post(const std::string& key, const Value& message) const;
  std::optional<Value> peek(const std::string& key) const { return read(key, false); }
  std::optional<Value> take(const std::string& key) const { return read(key, true); }

 private:
  std::optional<Value> read(const std::string& key, bool erase) const;

  std::shared_ptr<Ranks> ranks_;
  std::string prefix_;
};

}  // namespace ckpt::internal
