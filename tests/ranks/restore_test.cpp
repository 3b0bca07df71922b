#include <numeric>
#include <random>

#include "ckpt/convert.hpp"
#include "formats/tree/box.hpp"
#include "formats/tree/layout.hpp"
#include "support/rank_trainer.hpp"

namespace {

// Cuts one dimension as torch.chunk does, so that the last ranks may get nothing. Pairs of ranks may hold
// the same box.
TensorView shard_in(std::vector<std::int32_t>& all, const Shape& shape, std::size_t dimension, int copies,
                    const Ranks& ranks) {
  const int parts = ranks.world_size() / copies;
  const std::int64_t length = (shape[dimension] + parts - 1) / parts;
  Box box{Shape(shape.size(), 0), shape};
  box.offset[dimension] = std::min(length * (ranks.rank() / copies), shape[dimension]);
  box.shape[dimension] = std::min(length, shape[dimension] - box.offset[dimension]);
  TensorView part = part_of({.data = all.data(), .dtype = DType::int32, .shape = shape}, box);
  part.shard = {shape, box.offset, copies, ranks.rank() % copies};
  return part;
}

}  // namespace

TEST_CASE("shards of any cut are restored into any other, and read or exported whole") {
  const int seed = GENERATE(0, 1, 2, 3, 4, 5, 6, 7, 8, 9);
  std::mt19937 random(static_cast<unsigned>(seed));
  Shape shape(1 + random() % 3);
  for (std::int64_t& length : shape) length = 1 + static_cast<std::int64_t>(random() % 9);
  if (seed < 2) shape = {3, 701, 2203};  // many chunks
  std::vector<std::int32_t> expected(element_count(shape));
  std::iota(expected.begin(), expected.end(), 1);
  const TempDir temp;
  MemoryJob job;
  const int before = 2 + seed % 3, after = 1 + static_cast<int>(random() % 3);
  const std::size_t first_cut = random() % shape.size(), second_cut = random() % shape.size();
  CAPTURE(shape, before, after, first_cut, second_cut);
  run_ranks(job, before, [&](const RankPtr& ranks) {
    Manager manager(temp / "run", {.threads = 1, .ranks = ranks});
    const TensorView part = shard_in(expected, shape, first_cut, before == 4 ? 2 : 1, *ranks);
    manager.track("model", state_of(Map{{"w", part}, {"tied", part}}));
    manager.close({.step = 1});
  });
  CHECK(Store(temp / "run").verify("1").at(0).status == Status::ok);

  std::vector<std::int32_t> restored(expected.size());
  run_ranks(job, after, [&](const RankPtr& ranks) {
    Manager manager(temp / "run", {.threads = 1, .log = [](LogLevel, std::string_view) {}, .ranks = ranks});
    const TensorView part = shard_in(restored, shape, second_cut, 1, *ranks);
    manager.track("model", state_of(Map{{"w", part}, {"tied", part}}));
    manager.resume();
  });
  CHECK((restored == expected));

  export_checkpoint(Store(temp / "run").open(), temp / "whole.safetensors");
  for (const Checkpoint& checkpoint :
       {Store(temp / "run").open(), Store(temp / "whole.safetensors").open()}) {
    const Map* model =
        checkpoint.state().find("model") ? checkpoint.state().at("model").get_if<Map>() : nullptr;
    std::ranges::fill(restored, 0);
    checkpoint.read_into((model ? *model : checkpoint.state()).at("w").as<SavedTensor>(),
                         {.data = restored.data(), .dtype = DType::int32, .shape = shape});
    CHECK((restored == expected));
  }
}

TEST_CASE("a shard is refused by a process that is alone, and so are shards that leave a gap") {
  const TempDir temp;
  std::vector<float> numbers(2);
  TensorView half = view(numbers);
  half.shard = {{6}, {0}};
  const auto save = [&](const std::shared_ptr<Ranks>& ranks) {
    Manager manager(temp.path, {.ranks = ranks});
    TensorView own = half;
    own.shard->offset[0] = ranks ? 2 * ranks->rank() : 0;
    manager.track("w", state_of(own));
    manager.close({.step = 1});
  };
  CHECK_THAT(error_from(ErrorCode::invalid_argument, [&] { save(nullptr); }),
             ContainsSubstring("w is a shard"));
  CHECK_THAT(MemoryJob().run(2, save).at(1), ContainsSubstring("the ranks' parts of w do not fit together"));
  CHECK(Store(temp.path).list(true).empty());
}

TEST_CASE("damage that only one rank reads sends all ranks to the checkpoint before") {
  const TempDir temp;
  MemoryJob job;
  train_ranks(job, 3, temp.path, 2, {.every = 1});
  const fs::path file = temp / "step-00000002" / data_name(2);
  flip_bit(file, fs::file_size(file) - 1);  // in its own buffer
  check_ranks_resume_at(job, 3, temp.path, 1);
  CHECK_THAT(Store(temp.path).find("step-00000002").problem, ContainsSubstring("rank 2: the tensor"));
}

TEST_CASE("a resume on another number of ranks says what it can and can't restore") {
  const TempDir temp;
  MemoryJob job;
  train_ranks(job, 2, temp.path, 5, {});
  const int size = GENERATE(1, 4);
  std::string warning;
  run_ranks(job, size, [&](const RankPtr& ranks) {
    RankTrainer trainer(ranks, temp.path);
    expect(trainer.resume() == 5 && trainer.is_intact());
    expect(trainer.at.samples == 40 && trainer.at.world_size == size && trainer.at.rank == trainer.rank);
    expect(trainer.rank < 2 ? trainer.is_whole() : trainer.count == -1 && trainer.buffer[0] == 5);
    if (trainer.rank == 0) warning = trainer.warnings.text();
  });
  CHECK_THAT(warning, ContainsSubstring("Replicated and sharded state is restored in full") &&
                          ContainsSubstring(size == 1 ? "what rank 1 alone had is dropped"
                                                      : "ranks 2 to 3 will have rank 0's buffers and other "
                                                        "values, and no saved state for count"));
}

TEST_CASE("all ranks start from another run's weights, and read the stored config") {
  const TempDir temp;
  MemoryJob job;
  train_ranks(job, 2, temp / "base", 5, {.config = "wide"});
  run_ranks(job, 3, [&](const RankPtr& ranks) {
    expect(RankTrainer(ranks, temp / "base").manager.stored_config() == Value("wide"));
    RankTrainer trainer(ranks, temp / "new");
    expect(trainer.manager.stored_config().is_none());
    expect(trainer.resume({.init_from = temp / "base"}) == 0 &&
           trainer.weights == ToyTrainer::weights_at(5, 1000));
  });
}

TEST_CASE("a checkpoint of more ranks than files are kept open is restored and verified") {
  const TempDir temp;
  MemoryJob job;
  train_ranks(job, 70, temp.path, 1, {.health = {.enabled = false}});
  check_ranks_resume_at(job, 70, temp.path, 1);
  CHECK(Store(temp.path).verify("1").at(0).status == Status::ok);
  flip_bit(temp / "step-00000001" / data_name(69), 3);
  CHECK_THAT(Store(temp.path).verify("1").at(0).problem, ContainsSubstring("rank-00069.data"));
}
