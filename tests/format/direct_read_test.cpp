#include "pipeline/checkpoint_files.hpp"
#include "pipeline/tensor_reader.hpp"
#include "support/toy_trainer.hpp"

namespace {

// A checkpoint of one large tensor and many small ones, none of which is in the page cache.
struct ColdCheckpoint {
  ColdCheckpoint() {
    Map tensors{{"large", view(large)}};
    for (std::int64_t number = 0; number < 2000; ++number)
      tensors.set(number, TensorView{.data = small.data() + 333 * number, .shape = {333}});
    {
      Manager manager(temp.path);
      manager.track("all", state_of(tensors));
      manager.save({});
    }
    reopen();
  }

  void reopen() {
    file = real_file_system().open(folder / "rank-00000.data");
    file->sync();
    file->evict();
    const Manifest manifest = parse_manifest(read_text(folder / manifest_name));
    reader.emplace(open_files(real_file_system(), folder, manifest), 2);
  }

  bool reads_back() {
    std::vector<float> all_large(large.size()), all_small(small.size());
    TensorReads reads{{reader->index().saved_tensor(0), view(all_large)}};
    for (std::size_t id = 1; id <= 2000; ++id)
      reads.emplace_back(reader->index().saved_tensor(id),
                         TensorView{.data = &all_small[333 * (id - 1)], .shape = {333}});
    reader->read(reads);
    return all_large == large && all_small == small;
  }

  TempDir temp;
  fs::path folder = temp / "step-00000000";
  std::vector<float> large = ToyTrainer::weights_at(0, 9'000'001), small = ToyTrainer::weights_at(1, 666'000);
  std::unique_ptr<ReadableFile> file;
  std::optional<TensorReader> reader;
};

}  // namespace

TEST_CASE("a cold restore bypasses the page cache, unless other ranks are reading the same bytes") {
  const bool has_others = GENERATE(false, true);
  ColdCheckpoint cold;
  if (has_others) cold.reader->expect_other_readers();
  CHECK(cold.reads_back());
  if (cold.file->can_bypass_cache()) CHECK(cold.file->is_cached(cold.file->size() / 2) == has_others);
}

TEST_CASE("a cold restore reads a file that has been deleted, and names damage and a file that ends early") {
  ColdCheckpoint cold;
  const fs::path path = cold.folder / "rank-00000.data";
  SECTION("deleted") {
    fs::remove(path);
    CHECK(cold.reads_back());
  }
  SECTION("damaged") {
    flip_bit(path, cold.file->size() / 2);
    cold.reopen();
    CHECK_THAT(error_from(ErrorCode::damaged, [&] { cold.reads_back(); }),
               ContainsSubstring("all.large does not match its checksum"));
  }
  SECTION("cut short") {
    fs::resize_file(path, cold.file->size() / 2);
    CHECK_THAT(error_from(ErrorCode::damaged, [&] { cold.reads_back(); }),
               ContainsSubstring("ends within the tensor"));
  }
}
