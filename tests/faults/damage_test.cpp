#include "support/process.hpp"
#include "support/random_tree.hpp"
#include "support/toy_trainer.hpp"

TEST_CASE("any flipped bit, any truncation and any added byte in any file is detected", "[exhaustive]") {
  const TempDir temp;
  {
    ToyTrainer trainer(temp.path, {.every = 1});
    trainer.train_to(1);
    trainer.manager.record(trainer.at, {{"val", 0.5}});
  }
  const auto is_detected = [&](const fs::path& file) {
    Store store(temp.path);
    if (file.filename() == "metrics.json") return store.verify().at(0).status == Status::damaged;
    try {
      const Checkpoint checkpoint = store.open("step-00000001");
      checkpoint.load(checkpoint.state());
    } catch (const Error& error) {
      return error.code() == ErrorCode::damaged;
    }
    return false;
  };
  int trials = 0;
  for (const auto& [file, whole] : contents_of(temp / "step-00000001")) {
    for (std::size_t offset = 0; offset < whole.size(); ++offset) {
      CAPTURE(file, offset);
      for (int bit = 0; bit < 8; ++bit, ++trials) {
        flip_bit(file, offset, bit);
        REQUIRE(is_detected(file));
        flip_bit(file, offset, bit);
      }
    }
    std::ofstream(file, std::ios::app) << '\n';
    REQUIRE(is_detected(file));
    for (std::size_t size = whole.size(); size-- > 0; ++trials) {
      CAPTURE(file, size);
      fs::resize_file(file, size);
      REQUIRE(is_detected(file));
    }
    write_text(file, whole);
  }
  CHECK(resumed_step(temp.path) == 1);
  std::printf("%d flips and truncations\n", trials);
}

TEST_CASE("damaged metrics cost no checkpoint") {
  const TempDir temp;
  train(temp.path, 5, {.every = 1});
  for (const char* step : {"1", "2", "5"}) Store(temp.path).record(step, {{"loss", 9}});
  for (const char* id : {"step-00000001", "step-00000005"}) flip_bit(temp / id / "metrics.json", 5);
  CHECK(run_ckpt({"verify", temp.path}).status == 3);
  Store(temp.path).prune({.overrides = {.keep_last = 1, .keep_best = 1}});
  CHECK(live_steps(temp.path) == Steps{1, 5});
  CHECK(resumed_step(temp.path) == 5);
}

// Never write this fixture again: it stands for what users have on disk.
TEST_CASE("the version 1 store opens whole") {
  const TempDir temp;
  copy_tree(TEST_SOURCE_DIR "/fixtures/store_v1", temp.path);
  Store store(temp.path);
  std::vector<std::string> rows;
  for (const CheckpointInfo& info : store.verify()) {
    const Metadata metadata = info.metadata.value_or(Metadata{});
    rows.push_back(fmt::format("{} {} {} live={} pinned={} samples={} loss={} metrics={}", info.id,
                               name_of(info.status), name_of(metadata.kind), info.live, info.pinned,
                               metadata.at.samples, metadata.loss.value_or(0), metadata.metrics.size()));
  }
  CHECK(rows == std::vector<std::string>{
                    "step-00000001 ok minor live=true pinned=true samples=4 loss=1 metrics=0",
                    "step-00000002 ok major live=false pinned=false samples=8 loss=0.5 metrics=0",
                    "step-00000002-2 ok major live=true pinned=false samples=8 loss=0.5 metrics=1"});
  CHECK(store.policy() == Retention{.keep_last = 3, .major_every = 2, .max_bytes = 1 << 30});

  const Checkpoint checkpoint = store.open();
  CHECK(checkpoint.config() == Value(Map{{"name", "fixture"}}));
  const Map tree = checkpoint.load(checkpoint.state().at("tree")).as<Map>();
  CHECK(tree.at(-1) == Value(Tuple{{Value(), true, false, INT64_MIN, -0.0, "é", Bytes{std::byte{0xFF}},
                                    List{}, Tagged("set", List{1})}}));
  CHECK(tree.at("tied").as<TensorView>().data == tree.at("zeros").as<TensorView>().data);
  CHECK((packed_bytes(tree.at("zeros").as<TensorView>()) == Bytes(1'100'000)));
  CHECK(tree.at("dtypes").as<Map>().size() == 47);
  for (const auto& [name, value] : tree.at("dtypes").as<Map>()) {
    const auto& tensor = value.as<TensorView>();
    CHECK(Key(std::string(name_of(tensor.dtype))) == name);
    CHECK(packed_bytes(tensor) == Bytes(2 * size_of(tensor.dtype), std::byte{1}));
  }
  CHECK(resumed_step(temp.path) == 2);
  CHECK(store.undo_rollback().latest.id == "step-00000002");
}
