// Measures how the number of ranks affects the time to commit, list and open a checkpoint. The ranks are
// threads, and their key-value store is in memory.
#include <fmt/format.h>
#include <sys/resource.h>

#include <algorithm>
#include <barrier>
#include <random>

#include "ckpt/ckpt.hpp"
#include "measure.hpp"
#include "tests/support/memory_ranks.hpp"

namespace {

namespace fs = std::filesystem;

constexpr std::int64_t tensors = 100;
constexpr std::int64_t rows = 1024;
constexpr std::int64_t columns = 64;
constexpr int checkpoints = 5;

// The tensors are the same for any number of ranks. Each rank holds some rows of every tensor, and has its
// own generator.
void measure(const fs::path& directory, int ranks, std::vector<float>& numbers) {
  std::barrier all(ranks);
  std::vector<double> commits;
  const auto errors = MemoryJob().run(ranks, [&](const auto& own) {
    ckpt::Manager manager(directory,
                          {.health = {.enabled = false}, .async = false, .threads = 1, .ranks = own});
    const std::int64_t count = rows / ranks, first = count * own->rank();
    ckpt::Map model;
    for (std::int64_t tensor = 0; tensor < tensors; ++tensor) {
      model.set(tensor, ckpt::TensorView{.data = numbers.data() + (tensor * rows + first) * columns,
                                         .shape = {count, columns},
                                         .shard = ckpt::Shard{{rows, columns}, {first, 0}}});
    }
    std::mt19937 generator(static_cast<unsigned>(own->rank()));
    manager.track("model", ckpt::state_of(model));
    manager.track("generator", ckpt::state_of(generator), ckpt::Scope::per_rank);
    for (ckpt::Progress at = manager.resume(); at.step < checkpoints;) {
      at.advance();
      all.arrive_and_wait();
      const double seconds = seconds_for([&] { manager.save(at); });
      if (own->rank() == 0) commits.push_back(seconds);
    }
  });
  if (!errors[0].empty()) throw std::runtime_error(errors[0]);
  const ckpt::Store store(directory);
  std::vector<double> listings(checkpoints);
  for (double& seconds : listings) seconds = seconds_for([&] { store.list(); });
  const double opening = seconds_for([&] { store.open(); });
  const fs::path folder = store.find("latest").path;
  fmt::print("{:>5}  {:>8.3f} s  {:>12.2f} ms  {:>8.1f} ms  {:>9}  {:>9}\n", ranks, median_of(commits),
             1000 * median_of(listings) / checkpoints, 1000 * opening,
             fs::file_size(folder / "manifest.json"), fs::file_size(folder / "rank-00000.index"));
}

}  // namespace

int main(int argc, char** argv) {
  try {
    rlimit files{};
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    const fs::path root = new_folder_in(argc > 1 ? argv[1] : ".");

    std::vector<float> numbers(tensors * rows * columns);
    std::mt19937 random(std::random_device{}());
    std::ranges::generate(numbers, [&] { return std::normal_distribution<float>()(random); });
    fmt::print("ranks      commit  list, for each        open   manifest      index\n");
    for (const int ranks : {1, 32, 1024}) measure(root / std::to_string(ranks), ranks, numbers);
    fs::remove_all(root);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ckpt-bench-ranks: %s\n", error.what());
    return 1;
  }
}
