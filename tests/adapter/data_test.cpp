#include <numeric>

#include "adapter/support.hpp"

namespace {

using Ids = std::vector<std::size_t>;

struct Numbers : torch::data::Dataset<Numbers, std::size_t> {
  std::size_t get(std::size_t index) override { return index; }
  std::optional<std::size_t> size() const override { return 23; }
};

// The samples trained until step `stop` or the end of the third epoch, through torch::data's own loader.
Ids train_until(const fs::path& directory, std::int64_t stop, std::size_t batch_size, std::size_t workers,
                bool counts_samples = true) {
  ckpt::Manager manager(directory, {.every = 1});
  ckpt::Progress at = manager.resume();
  const auto loader =
      torch::data::make_data_loader(Numbers(), ckpt::ShuffleSampler(23, at, 5),
                                    torch::data::DataLoaderOptions(batch_size).workers(workers));
  Ids ids;
  for (; at.epoch < 3; at.next_epoch()) {
    for (const Ids& batch : *loader) {
      ids.insert(ids.end(), batch.begin(), batch.end());
      at.advance(counts_samples ? std::ssize(batch) : 0);
      manager.after_step(at);
      if (at.step == stop) return ids;
    }
  }
  return ids;
}

}  // namespace

TEST_CASE("stopped at any batch, a run repeats and skips no sample, in this epoch and the next") {
  const std::size_t workers = GENERATE(0, 2);
  const bool counts_samples = GENERATE(true, false);
  const TempDir temp;
  const Ids unbroken = train_until(temp / "unbroken", -1, 5, workers);
  REQUIRE(unbroken.size() == 69);
  for (const std::int64_t stop : {1, 3, 5, 6, 10}) {
    CAPTURE(stop);
    const fs::path directory = temp / std::to_string(stop);
    Ids ids = train_until(directory, stop, 5, workers, counts_samples);
    // Counted samples also keep the place when the batch size changes.
    for (const std::size_t id : train_until(directory, -1, counts_samples ? 4 : 5, workers, counts_samples))
      ids.push_back(id);
    CHECK(ids == unbroken);
  }
}

TEST_CASE("each epoch is another fair permutation, and the order never changes between releases") {
  const auto order = [](std::size_t size, std::int64_t epoch, std::uint64_t seed = 0) {
    const ckpt::Progress at{.epoch = epoch};
    return ckpt::ShuffleSampler(size, at, seed).next(size + 1).value_or(Ids{});
  };
  for (const std::size_t size : {0, 1, 2, 63, 64, 65, 1000, 4097}) {
    Ids ids = order(size, 1), all(size);
    std::iota(all.begin(), all.end(), 0);
    std::ranges::sort(ids);
    CHECK(ids == all);
  }
  CHECK(order(100, 0) != order(100, 1));
  CHECK(order(100, 1, 0) != order(100, 0, 1));
  std::map<Ids, int> counts;
  for (int epoch = 0; epoch < 24'000; ++epoch) ++counts[order(4, epoch)];
  CHECK(counts.size() == 24);
  for (const auto& [ids, count] : counts) CHECK(std::abs(count - 1000) < 130);
  CHECK(order(10, 2, 3) == Ids{7, 4, 0, 5, 3, 6, 2, 1, 9, 8});
}

TEST_CASE("ranks draw from one shuffle, and the place in it holds when their number changes") {
  std::vector<std::size_t> seen;
  ckpt::Progress at;
  for (const std::int64_t ranks : {2, 3}) {
    at.world_size = ranks;
    for (std::size_t size = 4; size == 4 && (ranks == 3 || at.step < 3);
         at.advance(static_cast<std::int64_t>(size))) {
      for (at.rank = 0; at.rank < ranks; ++at.rank) {
        const auto batch = ckpt::ShuffleSampler(53, at).next(4).value_or(std::vector<std::size_t>());
        CHECK((at.rank == 0 || batch.size() == size));
        size = batch.size();
        seen.insert(seen.end(), batch.begin(), batch.end());
      }
    }
  }
  CHECK(seen.size() == 54);
  CHECK(std::set(seen.begin(), seen.end()).size() == 53);
}
