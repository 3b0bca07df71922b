// A user's implementations of release 0.1.0's interfaces. The minimal ones override only what was pure
// virtual, so a new pure virtual function breaks them. The full ones override everything, so a changed
// signature does.
#include <ckpt/device.hpp>
#include <ckpt/ranks.hpp>
#include <ckpt/stateful.hpp>
#include <cstring>
#include <future>
#include <set>

#include "support/basics.hpp"

namespace released_interfaces {
namespace {

using namespace ckpt;
using Calls = std::set<std::string>;

struct MinimalDevice : Device {
  std::string name() const override { return "mine"; }
  void copy_to_host(void* host, const void* device, std::size_t bytes) override {
    std::memcpy(host, device, bytes);
  }
  void copy_to_device(void* device, const void* host, std::size_t bytes) override {
    std::memcpy(device, host, bytes);
  }
  void synchronize() override {}
};

struct FullDevice final : MinimalDevice {
  void copy_to_host_aside(void* host, const void* device, std::size_t bytes) override {
    note("copy_to_host_aside");
    Device::copy_to_host_aside(host, device, bytes);
  }
  std::shared_ptr<void> allocate_pinned(std::size_t bytes) override {
    note("allocate_pinned");
    return Device::allocate_pinned(bytes);
  }
  std::optional<int> cuda_index() const override { return Device::cuda_index(); }
  std::optional<DeviceMemory> memory() override {
    note("memory");
    return DeviceMemory{.allocated = 1, .reserved = 1, .peak = 1, .free = 1 << 30};
  }
  void reset_peak() override { Device::reset_peak(); }
  void empty_cache() override { note("empty_cache"); }

  // An overlapped save calls the device from a thread of its own.
  void note(const char* call) {
    const std::scoped_lock guard(mutex);
    calls.insert(call);
  }

  std::mutex mutex;
  Calls calls;
};

struct DeviceIsFull : std::exception {};

struct MinimalRuntime : Runtime {
  Value capture_rng(const Devices& /*devices*/) override { return seed; }
  std::string restore_rng(const Value& saved, const Devices& /*devices*/) override {
    seed = saved.as<std::int64_t>();
    return "";
  }
  bool is_out_of_memory(const std::exception& error) const override {
    return dynamic_cast<const DeviceIsFull*>(&error) != nullptr;
  }

  std::int64_t seed = 0;
};

struct FullRuntime final : MinimalRuntime {
  void adopt_data_order(const Value& saved) override { adopted = saved; }
  std::shared_ptr<Ranks> ranks() override { return Runtime::ranks(); }

  Value adopted;
};

struct KeyValueStore {
  std::mutex mutex;
  std::map<std::string, std::string> values;
};

// One of two ranks, which are threads of this process.
class MinimalRanks : public Ranks {
 public:
  MinimalRanks(KeyValueStore& store, int rank) : store_(store), rank_(rank) {}

  int rank() const override { return rank_; }
  int world_size() const override { return 2; }
  void set(const std::string& key, const std::string& value) override {
    const std::scoped_lock guard(store_.mutex);
    store_.values[key] = value;
  }
  std::optional<std::string> get(const std::string& key) override {
    const std::scoped_lock guard(store_.mutex);
    return store_.values.contains(key) ? std::optional(store_.values.at(key)) : std::nullopt;
  }
  void erase(const std::string& key) override {
    const std::scoped_lock guard(store_.mutex);
    store_.values.erase(key);
  }

 private:
  KeyValueStore& store_;
  int rank_;
};

struct FullRanks final : MinimalRanks {
  using MinimalRanks::MinimalRanks;
  std::int64_t collectives() override { return Ranks::collectives(); }
};

// One weight on a device.
struct MinimalState : Stateful {
  explicit MinimalState(std::shared_ptr<Device> on) : device(std::move(on)) {}

  TensorView view() { return {.data = &weight, .shape = {1}, .device = device, .steady = true}; }

  Value capture() override { return Map{{"weight", view()}, {"version", 1}}; }
  void check(const Value& saved, Check& check) override {
    if (check.wanted("weight")) check.tensor("weight", saved.as<Map>().at("weight"), view());
    if (saved.as<Map>().at("version") != Value(1)) check.mismatch("version", "it is not 1");
  }
  void restore(const Value& saved, Loader& loader) override {
    if (loader.load(saved.as<Map>().at("version")) != Value(1)) loader.warn("the version is not 1");
    if (loader.wanted("weight")) loader.read_into(saved.as<Map>().at("weight").as<SavedTensor>(), view());
    loader.wait();
  }

  std::shared_ptr<Device> device;
  float weight = 0;
};

struct FullState final : MinimalState {
  using MinimalState::MinimalState;

  Devices devices() override { return Stateful::devices(); }
  bool holds_weights() const override { return true; }
  std::function<void()> mark() override {
    return [this] { calls.insert("undo"); };
  }
  std::function<std::optional<std::string>()> watch() override {
    calls.insert("watch");
    return Stateful::watch();
  }
  std::shared_ptr<Runtime> runtime() override { return own_runtime; }

  std::shared_ptr<FullRuntime> own_runtime = std::make_shared<FullRuntime>();
  Calls calls;
};

// A user's own Check and Loader, such as a wrapper around another Stateful has.
struct OwnCheck final : Check {
  bool wanted(const std::string& /*key*/) override { return true; }
  void mismatch(const std::string& key, const std::string& /*what*/) override {
    calls.insert("mismatch " + key);
  }
  void tensor(const std::string& key, const Value& /*saved*/, const TensorView& /*live*/) override {
    calls.insert("tensor " + key);
  }

  Calls calls;
};

struct OwnLoader final : Loader {
  bool wanted(const std::string& /*key*/) override { return true; }
  void warn(const std::string& /*message*/) override {}
  void read_into(const SavedTensor& /*saved*/, TensorView target) override {
    *static_cast<float*>(target.data) = 7;
  }
  void wait() override {}
  Value load(const Value& saved) override { return saved; }
};

// Runs out of memory once, then saves `weight` as step 1.
void take_one_step(Manager& manager, MinimalState& state, float weight) {
  Progress at = manager.resume();
  manager.run_micro_batches(at, 2, [](const MicroBatch& part) {
    if (part.size > 1) throw DeviceIsFull();
    return 1.0;
  });
  state.weight = weight;
  at.advance(2);
  manager.after_step(at);
  manager.before_update();
  manager.close();
}

TEST_CASE("0.1.0: classes that override only the pure virtual functions save and resume") {
  const TempDir temp;
  Warnings warnings;
  const auto runtime = std::make_shared<MinimalRuntime>();
  const auto state = std::make_shared<MinimalState>(std::make_shared<MinimalDevice>());
  const Options options{.every = 1, .overlap = true, .log = warnings.logger(), .runtime = runtime};
  Manager first(temp.path, options);
  first.track("state", state);
  runtime->seed = 5;
  take_one_step(first, *state, 3);

  state->weight = 0;
  runtime->seed = 0;
  Manager second(temp.path, options);
  second.track("state", state);
  CHECK(second.resume().step == 1);
  CHECK(state->weight == 3);
  CHECK(runtime->seed == 5);
}

TEST_CASE("0.1.0: the optional functions of a Device and a Stateful are still called") {
  const TempDir temp;
  Warnings warnings;
  const auto device = std::make_shared<FullDevice>();
  const auto state = std::make_shared<FullState>(device);
  Manager first(temp / "run", {.every = 1, .overlap = true, .log = warnings.logger()});
  first.track("state", state);
  take_one_step(first, *state, 3);
  CHECK(state->calls == Calls{"undo", "watch"});
  CHECK(device->calls == Calls{"allocate_pinned", "copy_to_host_aside", "empty_cache", "memory"});

  state->weight = 0;
  Manager second(temp / "fine-tuned");
  second.track("state", state);
  CHECK(second.resume({.init_from = temp / "run"}).step == 0);
  CHECK(state->weight == 3);
}

TEST_CASE("0.1.0: a user's Ranks join two Managers, and a new rank adopts the data order") {
  const TempDir temp;
  // Returns what the rank's runtime has adopted.
  const auto run_rank = [&](const std::shared_ptr<Ranks>& ranks) {
    const auto state = std::make_shared<FullState>(std::make_shared<MinimalDevice>());
    state->own_runtime->seed = 5;
    Manager manager(temp.path, {.log = [](LogLevel, std::string_view) {}, .ranks = ranks});
    manager.track("state", state);
    Progress at = manager.resume();
    at.advance(1);
    manager.close(at);
    return state->own_runtime->adopted;
  };
  run_rank(nullptr);
  KeyValueStore store;
  auto second = std::async(std::launch::async, run_rank, std::make_shared<FullRanks>(store, 1));
  CHECK(run_rank(std::make_shared<MinimalRanks>(store, 0)).is_none());
  CHECK(second.get() == Value(5));
  CHECK(Store(temp.path).find("2").metadata->at.world_size == 2);
}

TEST_CASE("0.1.0: the library's Stateful works with a user's Check and Loader") {
  float weight = 0;
  const auto state = state_of(Map{{"weight", TensorView{.data = &weight, .shape = {1}}}});
  const Value saved = Map{{"weight", SavedTensor{.shape = {1}}}};
  OwnCheck check;
  state->check(saved, check);
  CHECK(check.calls == Calls{"tensor weight"});
  OwnLoader loader;
  state->restore(saved, loader);
  CHECK(weight == 7);
}

}  // namespace
}  // namespace released_interfaces
