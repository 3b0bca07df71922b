#include "adapter.hpp"

#ifdef USE_DISTRIBUTED
#include <cstdlib>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace ckpt::internal {
namespace {

std::string launcher_variable(const char* name) {
  const char* value = std::getenv(name);
  if (!value || !*value)
    throw Error(ErrorCode::invalid_state,
                c10::str("WORLD_SIZE is set, but ", name, " is not; start the job with torchrun"));
  return value;
}

template <typename Action>
auto translating_errors(Action action) {
  try {
    return action();
  } catch (const c10::Error& error) {
    throw Error(ErrorCode::rank_lost, error.what_without_backtrace());
  }
}

// Implements Ranks over c10d's TCPStore. It opens its own connection, so that the trainer's requests never
// wait behind the library's.
class StoreRanks final : public Ranks {
 public:
  StoreRanks()
      : rank_(std::stoi(launcher_variable("RANK"))), size_(std::stoi(launcher_variable("WORLD_SIZE"))) {
    const char* agent = std::getenv("TORCHELASTIC_USE_AGENT_STORE");
    c10d::TCPStoreOptions options;
    options.port = static_cast<std::uint16_t>(std::stoi(launcher_variable("MASTER_PORT")));
    options.isServer = rank_ == 0 && !(agent && std::string_view(agent) == "True");
    options.waitWorkers = false;
    options.multiTenant = true;
    store_ = translating_errors(
        [&] { return c10::make_intrusive<c10d::TCPStore>(launcher_variable("MASTER_ADDR"), options); });
  }

  int rank() const override { return rank_; }
  int world_size() const override { return size_; }

  void set(const std::string& key, const std::string& value) override {
    translating_errors([&] { store_->set(key, value); });
  }

  // The key is checked first, because the store's get() would block until the key exists.
  std::optional<std::string> get(const std::string& key) override {
    return translating_errors(
        [&] { return store_->check({key}) ? std::optional(store_->get_to_str(key)) : std::nullopt; });
  }

  void erase(const std::string& key) override {
    translating_errors([&] { store_->deleteKey(key); });
  }

 private:
  int rank_;
  int size_;
  c10::intrusive_ptr<c10d::Store> store_;
};

}  // namespace

std::shared_ptr<Ranks> launcher_ranks() { return std::make_shared<StoreRanks>(); }

}  // namespace ckpt::internal
#else
std::shared_ptr<ckpt::Ranks> ckpt::internal::launcher_ranks() { return nullptr; }
#endif
