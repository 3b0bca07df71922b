#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "ranks/step_vote.hpp"
#include "save/publisher.hpp"
#include "store/heartbeat.hpp"

namespace ckpt::internal {

inline constexpr const char* ordered_reason = "asked for by `ckpt save`";

// The orders of `ckpt save` that rank 0 has found in the store. Any thread may use it.
//
// Invariant: an order is proposed at each step until a save has taken it, and is answered once.
class SaveOrders {
 public:
  explicit SaveOrders(const Context& context) : context_(context) {}

  // Looks for new orders for the trainer with that token.
  void look(const std::string& token);

  // Adds what the waiting orders ask for. Without any, this costs one atomic load.
  void propose(Proposal& proposal) const;

  // Returns the orders that a save with `granted` fulfils. They wait no longer.
  std::vector<SaveOrder> take(const Proposal& granted);

  // answer_after_save() answers once the save of `step` has ended, possibly on that save's thread.
  void answer(const std::vector<SaveOrder>& orders, const SaveAnswer& answer) const;
  void answer_after_save(std::vector<SaveOrder> orders, std::int64_t step, Publisher& publisher) const;

 private:
  const Context& context_;
  std::atomic<bool> has_waiting_ = false;
  mutable std::mutex mutex_;  // Guards the two fields below.
  std::vector<SaveOrder> waiting_;
  std::set<std::string> seen_;
};

}  // namespace ckpt::internal
