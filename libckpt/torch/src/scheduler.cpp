#include "adapter.hpp"

namespace ckpt {
namespace internal {

using Plateau = torch::optim::ReduceLROnPlateauScheduler;

// LibTorch's schedulers have no save or load, and their counters are not public. C++ skips access checks in
// an explicit template instantiation, so RevealMembers can take pointers to those members and expose them
// through scheduler_members().
auto scheduler_members(torch::optim::LRScheduler& scheduler);
auto scheduler_members(Plateau& scheduler);

template <typename Scheduler, auto... Members>
struct RevealMembers {
  friend auto scheduler_members(Scheduler& scheduler) { return std::tie(scheduler.*Members...); }
};

template struct RevealMembers<torch::optim::LRScheduler, &torch::optim::LRScheduler::step_count_>;
template struct RevealMembers<Plateau, &Plateau::best, &Plateau::num_bad_epochs, &Plateau::cooldown_counter,
                              &Plateau::last_epoch>;

namespace {

class SchedulerState final : public TorchState {
 public:
  using Fields = std::vector<std::pair<const char*, std::shared_ptr<Stateful>>>;
  SchedulerState(std::string tag, Fields fields) : tag_(std::move(tag)), fields_(std::move(fields)) {}

  Value capture() override {
    Map state;
    for (const auto& [name, field] : fields_) state.set(name, field->capture());
    return Tagged(tag_, std::move(state));
  }

  void check(const Value& saved, Check& check) override {
    if (saved.get_if<Map>()) return;
    if (saved.as<Tagged>().tag() != tag_) {
      check.mismatch("", c10::str("is ", describe(saved), " in the checkpoint and a ", tag_, " here"));
      return;
    }
    for (const auto& [name, field] : fields_)
      field->check(saved.as<Tagged>().value().as<Map>().at(name), check);
  }

  void restore(const Value& saved, Loader& loader) override {
    if (saved.get_if<Map>()) {
      loader.warn("this is a Python scheduler's state, which counts steps differently; it was skipped");
      return;
    }
    for (const auto& [name, field] : fields_)
      field->restore(saved.as<Tagged>().value().as<Map>().at(name), loader);
  }

 private:
  std::string tag_;
  Fields fields_;
};

}  // namespace
}  // namespace internal

std::shared_ptr<Stateful> state_of(torch::optim::LRScheduler& scheduler) {
  auto [step_count] = internal::scheduler_members(scheduler);
  return std::make_shared<internal::SchedulerState>(
      "libtorch.LRScheduler", internal::SchedulerState::Fields{{"step_count", state_of(step_count)}});
}

std::shared_ptr<Stateful> state_of(torch::optim::ReduceLROnPlateauScheduler& scheduler) {
  auto [best, bad_epochs, cooldown, last_epoch] = internal::scheduler_members(scheduler);
  return std::make_shared<internal::SchedulerState>(
      "libtorch.ReduceLROnPlateau", internal::SchedulerState::Fields{{"best", state_of(best)},
                                                                     {"num_bad_epochs", state_of(bad_epochs)},
                                                                     {"cooldown_counter", state_of(cooldown)},
                                                                     {"last_epoch", state_of(last_epoch)}});
}

}  // namespace ckpt
