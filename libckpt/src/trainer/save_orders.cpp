#include "trainer/save_orders.hpp"

#include <algorithm>
#include <utility>

#include "base/names.hpp"

namespace ckpt::internal {

void SaveOrders::look(const std::string& token) {
  const std::vector<SaveOrder> orders = read_orders(context_);
  const std::scoped_lock guard(mutex_);
  for (const SaveOrder& order : orders) {
    if (order.token == token && seen_.insert(order.name).second) waiting_.push_back(order);
  }
  has_waiting_ = !waiting_.empty();
}

void SaveOrders::propose(Proposal& proposal) const {
  if (!has_waiting_.load(std::memory_order_relaxed)) return;
  const std::scoped_lock guard(mutex_);
  for (const SaveOrder& order : waiting_) {
    proposal.is_ordered = true;
    proposal.major |= order.major;
    if (order.stop && proposal.stop.empty()) proposal.stop = "stopped by `ckpt save --stop`";
  }
}

// An order that has come since the ranks voted may ask for more than they have agreed on.
std::vector<SaveOrder> SaveOrders::take(const Proposal& granted) {
  std::vector<SaveOrder> taken;
  if (!granted.is_ordered) return taken;
  const std::scoped_lock guard(mutex_);
  std::erase_if(waiting_, [&](const SaveOrder& it) {
    const bool is_met = (granted.major || !it.major) && (!granted.stop.empty() || !it.stop);
    if (is_met) taken.push_back(it);
    return is_met;
  });
  has_waiting_ = !waiting_.empty();
  return taken;
}

void SaveOrders::answer(const std::vector<SaveOrder>& orders, const SaveAnswer& answer) const {
  for (const SaveOrder& order : orders) {
    try {
      write_answer(context_, order.name, answer);
    } catch (const Error& error) {
      context_.log.warn("can't answer the request from `ckpt save`: {}", error.what());
      clear_order(context_, order.name);  // The command sees that, and stops waiting.
    }
  }
}

void SaveOrders::answer_after_save(std::vector<SaveOrder> orders, std::int64_t step,
                                   Publisher& publisher) const {
  if (orders.empty()) return;
  publisher.when_idle([this, step, orders = std::move(orders)](StoreWriter& writer) {
    const std::string& id = writer.parent();
    answer(orders,
           step_in_name(id) == step
               ? SaveAnswer{.id = id}
               : SaveAnswer{.error = fmt::format("step {} was not saved; `ckpt log` says why", step)});
  });
}

}  // namespace ckpt::internal
