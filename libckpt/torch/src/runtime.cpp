#include <ATen/Context.h>
#include <ATen/ops/randint.h>

#include <cstring>
#include <mutex>

#include "adapter.hpp"

namespace ckpt {
namespace internal {
namespace {

constexpr const char* rng_tag = "libtorch.rng";

// Returns the CPU's generator and then those of `devices`. Saved states are matched to them by position, so
// that a run can move from cuda:0 to cuda:3.
std::vector<at::Generator> default_generators(const Devices& devices) {
  std::vector<at::Generator> generators{at::globalContext().defaultGenerator(at::kCPU)};
  for (const auto& device : devices) {
    try {
      if (const auto place = torch_device_of(*device))
        generators.push_back(at::globalContext().defaultGenerator(*place));
    } catch (const c10::NotImplementedError&) {
      // Ignored: a device without a default generator has no random state to save.
    }
  }
  return generators;
}

std::string kind_of(const at::Generator& generator) {
  return c10::DeviceTypeName(generator.device().type(), true);
}

class TorchRuntime final : public Runtime {
 public:
  Value capture_rng(const Devices& devices) override {
    List states;
    for (const at::Generator& generator : default_generators(devices)) {
      states.emplace_back(Tuple{{kind_of(generator), generator_state(generator)}});
    }
    return Tagged(rng_tag, std::move(states));
  }

  std::string restore_rng(const Value& saved, const Devices& devices) override {
    const auto* tagged = saved.get_if<Tagged>();
    if (!tagged || tagged->tag() != rng_tag) return "the random state is another framework's and was skipped";
    const List& states = tagged->value().as<List>();
    const std::vector<at::Generator> generators = default_generators(devices);
    std::size_t restored = 0;
    for (; restored < std::min(states.size(), generators.size()); ++restored) {
      const List& state = states[restored].as<Tuple>().items;
      if (state.size() != 2 || state[0] != Value(kind_of(generators[restored]))) break;
      try {
        set_generator_state(generators[restored], state[1].as<Bytes>());
      } catch (const c10::Error&) {
        return "the random state is another LibTorch version's and was skipped";
      }
    }
    const bool all = restored == states.size() && restored == generators.size();
    return all ? "" : "the random state was saved for other devices";
  }

  void reseed(std::uint64_t salt, const Devices& devices) override {
    for (at::Generator& generator : default_generators(devices)) {
      const at::Tensor drawn =
          at::randint(INT64_MAX, {}, generator, at::dtype(at::kLong).device(generator.device()));
      const std::uint64_t seed = static_cast<std::uint64_t>(drawn.item<std::int64_t>()) + salt;
      const std::scoped_lock guard(generator.mutex());
      generator.set_current_seed(seed);
    }
  }

  std::shared_ptr<Ranks> ranks() override { return launcher_ranks(); }

  bool is_out_of_memory(const std::exception& error) const override {
    return dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr;
  }
};

class GeneratorState final : public TorchState {
 public:
  explicit GeneratorState(at::Generator generator) : generator_(std::move(generator)) {}

  Value capture() override { return generator_state(generator_); }

  void check(const Value& saved, Check& check) override {
    try {
      set_generator_state(generator_.clone(), saved.as<Bytes>());
    } catch (const c10::Error&) {
      check.mismatch("", "is the state of another kind of generator");
    }
  }

  void restore(const Value& saved, Loader& /*loader*/) override {
    set_generator_state(generator_, saved.as<Bytes>());
  }

  std::function<void()> mark() override {
    return [this, state = generator_state(generator_)] { set_generator_state(generator_, state); };
  }

 private:
  at::Generator generator_;
};

}  // namespace

Bytes generator_state(const at::Generator& generator) {
  const std::scoped_lock guard(at::Generator(generator).mutex());
  const at::Tensor state = generator.get_state();
  const auto* first = static_cast<const std::byte*>(state.const_data_ptr());
  return {first, first + state.nbytes()};
}

void set_generator_state(at::Generator generator, const Bytes& state) {
  const at::Tensor tensor = at::empty({std::ssize(state)}, at::kByte);
  std::ranges::copy(state, static_cast<std::byte*>(tensor.data_ptr()));
  const std::scoped_lock guard(generator.mutex());
  generator.set_state(tensor);
}

std::shared_ptr<Runtime> torch_runtime() { return std::make_shared<TorchRuntime>(); }

}  // namespace internal

std::shared_ptr<Stateful> state_of(at::Generator generator) {
  return std::make_shared<internal::GeneratorState>(std::move(generator));
}

}  // namespace ckpt
