#include <future>
#include <numeric>
#include <set>

#include "pipeline/slice_stream.hpp"
#include "support/process.hpp"
#include "support/queued_device.hpp"
#include "support/random_tree.hpp"
#include "support/rank_trainer.hpp"
#include "support/simulated_store.hpp"

namespace {

// A tensor of 32-bit numbers in any layout, whose memory counts up from `first`, gaps included.
struct Counted {
  Counted(Shape shape, Shape strides, std::shared_ptr<Device> device, std::int32_t first = 0)
      : memory(static_cast<std::size_t>(Block{shape, strides, {}}.source_span())),
        tensor{memory.data(), DType::int32, std::move(shape), std::move(strides), std::move(device)} {
    std::iota(memory.begin(), memory.end(), first);
  }

  std::size_t bytes() const { return byte_size(tensor.dtype, tensor.shape); }

  std::vector<std::int32_t> memory;
  TensorView tensor;
};

std::vector<Slice> chunks_of(const TensorView& tensor) {
  std::vector<Slice> chunks;
  for (std::size_t offset = 0; offset < byte_size(tensor.dtype, tensor.shape); offset += chunk_bytes)
    chunks.push_back({&tensor, offset, chunk_bytes});
  return chunks;
}

void save_tensor(const fs::path& directory, const TensorView& tensor, Options options) {
  ToyTrainer trainer(directory, std::move(options));
  trainer.manager.track("tensor", state_of(tensor));
  trainer.manager.save({.step = 1});
  trainer.manager.close();
}

void restore_tensor(const fs::path& directory, const TensorView& tensor, int threads = 3) {
  ToyTrainer trainer(directory, {.async = false, .threads = threads});
  trainer.manager.track("tensor", state_of(tensor));
  trainer.resume();
}

}  // namespace

TEST_CASE("the device has two copies in flight while the same few threads work on other chunks") {
  const Direction direction = GENERATE(Direction::out_of_tensor, Direction::into_tensor);
  const auto device = std::make_shared<QueuedDevice>();
  Counted counted({10 << 20}, {1}, device);
  std::vector<Slice> chunks = chunks_of(counted.tensor);

  // The third copy and a job of a neighbouring buffer each wait for the other to have begun.
  const std::size_t met_chunk = direction == Direction::out_of_tensor ? 4 : 16;
  std::promise<void> is_copying, is_working;
  const auto meet = [](std::promise<void>& own, std::promise<void>& other) {
    own.set_value();
    return other.get_future().wait_for(std::chrono::seconds(60)) == std::future_status::ready;
  };
  int copies = 0;
  std::atomic<int> meetings = 0;
  device->before_each_copy = [&] {
    if (++copies == 3 && device->queued() == 2) meetings += meet(is_copying, is_working) ? 1 : 0;
  };
  std::mutex mutex;
  std::set<pid_t> threads;
  SliceStream().run(chunks, direction, 3, [&](Job job, std::size_t /*worker*/) {
    if (job.first == met_chunk) meetings += meet(is_working, is_copying) ? 1 : 0;
    const std::scoped_lock guard(mutex);
    threads.insert(gettid());
  });
  CHECK(meetings == 2);
  CHECK(threads.size() <= 3);
  CHECK(device->synchronizations == 1);
  CHECK(device->moved_bytes == counted.bytes());
  CHECK(device->foreign_calls == 0);
}

TEST_CASE("after a failure in a job or a copy, the stream throws it with no copy left in flight") {
  const Direction direction = GENERATE(Direction::out_of_tensor, Direction::into_tensor);
  const std::size_t workers = GENERATE(1U, 4U);
  const bool is_in_job = GENERATE(true, false);
  const auto device = std::make_shared<QueuedDevice>();
  Counted counted({8 << 20}, {1}, device);
  std::vector<Slice> chunks = chunks_of(counted.tensor);
  device->before_each_copy = [&, copies = 0]() mutable {
    if (!is_in_job && ++copies == 3) throw Error(ErrorCode::io, "copy");
  };
  SliceStream stream;
  const auto work = [&](Job job, std::size_t /*worker*/) {
    if (is_in_job && job.first == 13) throw Error(ErrorCode::io, "job");
  };
  CHECK(error_from(ErrorCode::io, [&] { stream.run(chunks, direction, workers, work); }) ==
        (is_in_job ? "job" : "copy"));
  CHECK(device->queued() == 0);
}

TEST_CASE("a strided device tensor moves at most twice its size, whatever layout it was saved from") {
  const auto [shape, strides] = GENERATE(table<Shape, Shape>({
      {{2500, 2100}, {1, 2500}},                 // transposed
      {{900, 1000}, {1, 900}},                   // transposed, and smaller than a buffer
      {{3, 700, 900}, {630'000, 1, 700}},        // a stack of transposed matrices
      {{300, 500, 3, 3}, {4500, 1, 1500, 500}},  // channels last
      {{1500, 1000}, {4000, 1}},                 // a quarter of the columns
      {{1100, 1200}, {1, 4400}},                 // the same, transposed
      {{12'000, 100}, {1000, 1}},                // short rows
      {{200, 3}, {4097, 2048}},                  // single elements, far apart
  }));
  CAPTURE(shape, strides);
  const TempDir temp;
  const auto device = std::make_shared<QueuedDevice>();
  const Counted original(shape, strides, device), on_host(shape, strides, nullptr);
  const std::size_t most = 2 * original.bytes();
  for (const bool async : {true, false}) {
    save_tensor(temp / (async ? "staged" : "streamed"), original.tensor, {.async = async});
    CHECK(std::exchange(device->moved_bytes, 0) <= most);
  }
  save_tensor(temp / "host", on_host.tensor, {});
  CHECK(Store(temp / "staged").open().state() == Store(temp / "streamed").open().state());

  const Bytes expected = packed_bytes(original.tensor);
  const auto restores = [&](const char* name, const Shape& layout, std::shared_ptr<Device> where) {
    const Counted target(original.tensor.shape, layout, std::move(where), -1'000'000'000);
    restore_tensor(temp / name, target.tensor);
    const auto changed = std::ranges::count_if(target.memory, [](std::int32_t it) { return it >= 0; });
    return packed_bytes(target.tensor) == expected &&
           4 * static_cast<std::size_t>(changed) == target.bytes() &&
           std::exchange(device->moved_bytes, 0) <= most;
  };
  const Shape row_major = strides_of({.shape = shape});
  CHECK(restores("streamed", strides, device));
  CHECK(restores("host", strides, device));
  CHECK(restores("streamed", row_major, device));
  CHECK(restores("streamed", row_major, nullptr));
}

TEST_CASE("random layouts on the host and on two devices, with events or without, come back in any others") {
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    CAPTURE(seed);
    RandomTrees random(seed);
    const std::array<std::shared_ptr<Device>, 3> places{nullptr, std::make_shared<QueuedDevice>(true),
                                                        std::make_shared<QueuedDevice>(false)};
    Map sources, targets;
    for (std::int64_t number = 0; number < 12; ++number) {
      const Shape shape =
          number % 4 == 0 ? Shape{2 + random.below(4), 20 + random.below(60), 1500} : random.shape();
      const DType dtype = number % 4 == 0 ? DType::complex128 : random.dtype();
      for (Map* tensors : {&sources, &targets}) {
        TensorView tensor = random.tensor(dtype, shape);
        tensor.device = places.at(static_cast<std::size_t>(random.below(3)));
        tensors->set(number, tensor);
      }
    }
    const TempDir temp;
    const int threads = std::array{1, 2, 9}[seed % 3];
    for (const Map* tensors : {&sources, &targets}) {
      ToyTrainer trainer(temp.path, {.every = 1, .async = seed < 3, .threads = threads});
      trainer.manager.track("all", state_of(*tensors));
      if (trainer.resume({.accept_unhealthy = true}) == 0) trainer.train_to(1);
    }
    REQUIRE(by_content(targets) == by_content(sources));
  }
}

TEST_CASE(
    "a tensor in several pieces that freezes in the middle of a run is shared from the third save after") {
  const TempDir temp;
  Counted counted({2500, 2100}, {1, 2500}, std::make_shared<QueuedDevice>());
  ToyTrainer trainer(temp.path, {.every = 1}, 15'000'000);
  trainer.manager.track("tensor", state_of(counted.tensor));
  for (std::int64_t step = 1; step <= 5; ++step) {
    if (step <= 2) std::iota(counted.memory.begin(), counted.memory.end(), step);
    trainer.train_to(step);
  }
  trainer.manager.close();
  CHECK(Store(temp.path).list().back().shared_bytes > 0);
}

TEST_CASE(
    "a tensor in several pieces is shared between minors, by ranks with overlap, and survives a rollback") {
  const TempDir temp;
  MemoryJob job;
  const auto run = [&](int size, std::int64_t first, std::int64_t last) {
    run_ranks(job, size, [&](const RankPtr& ranks) {
      const auto device = std::make_shared<QueuedDevice>();
      // Every rank has the first, and each has its own rows of the second.
      const std::int64_t rows = 2400 / size, row = rows * ranks->rank();
      Counted frozen({1100, 1200}, {1, 1100}, device, first == 0 ? 0 : 7),
          shard({rows, 1000}, {1, rows}, device);
      shard.tensor.shard = Shard{{2400, 1000}, {row, 0}};
      frozen.tensor.steady = shard.tensor.steady = true;
      const auto shard_at = [&](std::int64_t step) {
        std::vector<std::int32_t> numbers;
        for (std::int64_t place = 0; place < rows * 1000; ++place)
          numbers.push_back(static_cast<std::int32_t>(step + (row + place % rows) * 1000 + place / rows));
        return numbers;
      };
      RankTrainer trainer(ranks, temp.path, {.every = 1, .overlap = true});
      trainer.manager.track("device", state_of(Map{{"frozen", frozen.tensor}, {"shard", shard.tensor}}));
      expect(trainer.resume() == first && frozen.memory[5] == 5 &&
             (first == 0 || shard.memory == shard_at(first)));
      while (trainer.at.step < last) {
        trainer.manager.before_update();
        std::ranges::copy(shard_at(trainer.at.step + 1), shard.memory.begin());
        trainer.step();
      }
      trainer.manager.close();
      expect(device->foreign_calls == 0);
    });
  };
  run(2, 0, 3);
  CHECK(Store(temp.path).list().back().shared_bytes > 0);
  Store(temp.path).rollback("2");
  run(3, 2, 3);
  for (const CheckpointInfo& info : Store(temp.path).verify()) CHECK(info.status == Status::ok);
}

TEST_CASE(
    "the tuner puts back a tensor in several pieces, and a diff finds it equal to the same in one piece") {
  const TempDir temp;
  Counted counted({1500, 1100}, {1, 1500}, std::make_shared<QueuedDevice>());
  const Counted on_host({1500, 1100}, {1, 1500}, nullptr);
  {
    ToyTrainer trainer(temp / "device");
    trainer.manager.track("tensor", state_of(counted.tensor));
    trainer.resume();
    trainer.manager.tune_batch_size([&](std::int64_t /*size*/) { std::ranges::fill(counted.memory, 0); },
                                    {.max_size = 2});
    CHECK(counted.memory == on_host.memory);
    trainer.manager.save({.step = 1});
  }
  save_tensor(temp / "host", on_host.tensor, {});
  CHECK(run_ckpt({"diff", temp / "device", temp / "host"}).status == 0);
}

TEST_CASE("a rank's threads are its share of the host's cores, or of its cgroup's quota") {
  const TempDir temp;
  CHECK(share_of_cores(96, temp.path) == 96);
  write_text(temp / "proc/self/cgroup", "0::/job/step\n");
  write_text(temp / "proc/self/mountinfo", "30 1 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n");
  write_text(temp / "sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
  CHECK(share_of_cores(96, temp.path) == 96);
  write_text(temp / "sys/fs/cgroup/job/cpu.max", "2350000 100000\n");
  CHECK(share_of_cores(96, temp.path) == 24);

  write_text(temp / "proc/self/cgroup", "3:cpu,cpuacct:/\n");
  write_text(temp / "proc/self/mountinfo",
             "30 1 0:26 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n");
  write_text(temp / "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  write_text(temp / "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  setenv("LOCAL_WORLD_SIZE", "8", 1);
  CHECK(share_of_cores(96, temp.path) == 12);
  write_text(temp / "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "3200000\n");
  CHECK(share_of_cores(96, temp.path) == 4);
  unsetenv("LOCAL_WORLD_SIZE");
}
