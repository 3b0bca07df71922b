#include <cmath>

#include "formats/native/tree_codec.hpp"
#include "formats/tree/numbers.hpp"
#include "support/process.hpp"
#include "support/random_tree.hpp"
#include "support/toy_trainer.hpp"

namespace {

Checkpoint saved(const fs::path& directory, Value tree, Options options = {}) {
  options.log = [](LogLevel, std::string_view) {};
  Manager manager(directory, options);
  manager.track("tree", state_of(tree));
  manager.save({});
  manager.close();
  return Store(directory).open();
}

}  // namespace

TEST_CASE("random trees come back exactly") {
  for (std::uint64_t seed = 0; seed < 150; ++seed) {
    CAPTURE(seed);
    const TempDir temp;
    RandomTrees random(seed);
    const Value tree = List{random.tree(4), random.tree(3), INT64_MIN, INT64_MAX, -0.0};
    const Checkpoint checkpoint = saved(temp.path, tree, {.async = seed % 2 == 0});
    REQUIRE(by_content(checkpoint.load(checkpoint.state().at("tree"))) == by_content(tree));
  }
}

TEST_CASE("tensors of many chunks go from any layout into any other") {
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    CAPTURE(seed);
    const TempDir temp;
    RandomTrees random(seed);
    const DType dtype =
        std::array{DType::uint8, DType::bfloat16, DType::float32, DType::complex128}[seed % 4];
    const Shape shape{3 + random.below(4), 100 + random.below(50),
                      2100 / static_cast<std::int64_t>(size_of(dtype)), 2};
    const TensorView source = random.tensor(dtype, shape);
    const TensorView target = random.tensor(dtype, shape);
    const Checkpoint checkpoint = saved(temp.path, source, {.async = seed < 4});
    checkpoint.read_into(checkpoint.state().at("tree").as<SavedTensor>(), target);
    REQUIRE(packed_bytes(target) == packed_bytes(source));
  }
}

TEST_CASE("tied tensors are stored once and come back tied, and equal ones stay apart") {
  const TempDir temp;
  std::vector<float> weights = ToyTrainer::weights_at(1, 1000);
  std::vector<float> twin = weights;
  const Checkpoint checkpoint = saved(temp.path, List{view(weights), view(weights), view(twin)});
  CHECK(checkpoint.info().tensor_bytes == 8000);
  const List loaded = checkpoint.load(checkpoint.state().at("tree")).as<List>();
  CHECK(loaded[0].as<TensorView>().data == loaded[1].as<TensorView>().data);
  CHECK(loaded[0].as<TensorView>().data != loaded[2].as<TensorView>().data);
  const List& stored = checkpoint.state().at("tree").as<List>();
  CHECK(stored[0].as<SavedTensor>().hash == stored[2].as<SavedTensor>().hash);
}

TEST_CASE("weights shrink, and noise does not grow") {
  std::mt19937 random(1);
  std::vector<float> weights(1 << 20);
  for (float& weight : weights) weight = std::normal_distribution<float>(0, 0.02F)(random);
  const TempDir temp;
  CHECK(saved(temp / "weights", view(weights)).info().bytes < 0.84 * (4 << 20));
  for (float& weight : weights) weight = std::bit_cast<float>(static_cast<std::uint32_t>(random()));
  CHECK(saved(temp / "noise", view(weights)).info().bytes < (4 << 20) + 2000);
}

TEST_CASE("an infinity in a tensor is finite enough, and a NaN is not") {
  const TempDir temp;
  std::vector<float> mask(600'000, -INFINITY);
  const auto is_finite = [&](const char* name) {
    return saved(temp / name, view(mask)).info().metadata.value_or(Metadata{}).finite;
  };
  CHECK(is_finite("mask"));
  mask.back() = -NAN;
  CHECK_FALSE(is_finite("nan"));
}

TEST_CASE("statistics count NaN and infinities apart from the numbers") {
  const TempDir temp;
  std::vector<float> numbers{1, -3, NAN, 8, INFINITY, NAN};
  const Checkpoint checkpoint = saved(temp.path, view(numbers));
  const TensorStats stats =
      checkpoint.stats(checkpoint.state().at("tree").as<SavedTensor>()).value_or(TensorStats{});
  CHECK(std::tuple(stats.min, stats.max, stats.mean, stats.nans, stats.infinities) ==
        std::tuple(-3.0, 8.0, 2.0, 2U, 1U));
}

TEST_CASE("a list that Python has packed is restored into a vector") {
  const TempDir temp;
  WireWriter wire;
  write_tree(wire, List{3, -1, 2});
  const ByteSpan packed = bytes_of(wire.bytes);
  saved(temp.path, Tagged(packed_tag, Bytes(packed.begin(), packed.end())));
  std::vector<int> order;
  Manager manager(temp.path);
  manager.track("tree", state_of(order));
  manager.resume();
  CHECK(order == std::vector{3, -1, 2});
}

TEST_CASE("a reader written from the format's description reads our files") {
  const TempDir temp;
  RandomTrees random(3);
  std::vector<float> weights = ToyTrainer::weights_at(5, 300'000);
  const TensorView halves = random.tensor(DType::bfloat16, {40, 50});
  saved(
      temp.path,
      Map{{"w", view(weights)}, {-7, Tuple{{true, 0.5, "é", Value()}}}, {"t", Tagged("set", List{halves})}});
  const Outcome outcome = run_shell("python3 " TEST_SOURCE_DIR "/format/read_checkpoint.py " +
                                    shell_word(temp / "step-00000000"));
  INFO(outcome.err);
  REQUIRE(outcome.status == 0);
  const auto tree = outcome.json()["state"]["tree"];
  CHECK(tree["-7"] == nlohmann::json{true, 0.5, "é", nullptr});
  CHECK(tree["w"]["bytes"] == to_hex(checksum_of(std::as_bytes(std::span(weights)))));
  CHECK(tree["t"]["set"][0] == nlohmann::json{{"dtype", "bfloat16"},
                                              {"shape", {40, 50}},
                                              {"bytes", to_hex(checksum_of(packed_bytes(halves)))}});
}
