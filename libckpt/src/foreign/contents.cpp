#include "foreign/contents.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "formats/fail.hpp"
#include "formats/foreign/loose_json.hpp"
#include "formats/native/wire.hpp"
#include "formats/text/units.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"
#include "pipeline/strided_copy.hpp"
#include "pipeline/transfer.hpp"

namespace ckpt::internal {
namespace {

class ForeignContents final : public Contents {
 public:
  ForeignContents(ForeignFile file, CheckpointInfo checkpoint)
      : Contents(std::move(checkpoint)), file_(std::move(file)), state_(state_in(file_.root)) {
    file_.root = {};
  }

  const Map& state() const override { return state_; }
  const Value& config() const override { return file_.config; }
  std::uint64_t bytes_to_check() const override { return file_.checked_bytes; }

  void check(const Tick& tick) override {
    for (const auto& check : file_.checks) check(tick);
  }

  void read(const SavedTensor& tensor, std::uint64_t first_byte, std::span<std::byte> packed) override {
    file_.tensor(tensor).read(first_byte, packed);
  }

  void read_into(const TensorReads& reads) override {
    Transfer transfer;
    HostBuffer buffer;
    for (const auto& [saved, target] : reads) {
      validate(target);
      if (saved.dtype != target.dtype || saved.shape != target.shape)
        fail(ErrorCode::mismatch, "{} can't be read into {}", describe(saved), describe(target));
      const std::uint64_t size = byte_size(saved.dtype, saved.shape);
      const bool is_packed = !target.device && is_row_major(target);
      // A strided tensor on a device is moved whole, or each part would move much of its memory.
      const std::uint64_t step = streams_well(target) ? stream_bytes : size;
      for (std::uint64_t done = 0; done < size; done += step) {
        const std::size_t bytes = std::min(step, size - done);
        std::byte* packed =
            is_packed ? static_cast<std::byte*>(target.data) + done : buffer.reserve(step, nullptr);
        read(saved, done, {packed, bytes});
        transfer.copy({{Slice{&target, done, bytes, packed}}}, Direction::into_tensor, 1);
      }
    }
  }

 private:
  ForeignFile file_;
  Map state_;
};

ForeignFile open_single(const FilePool& files, const Path& path) {
  return parse_foreign_file(files.open(path));
}

ForeignFile open_shards(const FilePool& files, const Path& folder, const Map& weight_map) {
  ForeignFile whole;
  Map tensors;
  std::set<std::string> opened;
  for (const auto& [name, value] : weight_map) {
    const auto& shard_name = value.as<std::string>();
    if (!is_plain_name(shard_name))
      fail(ErrorCode::damaged, "the shard '{}' is not in the index's folder", shard_name);
    if (opened.insert(shard_name).second) {
      const ForeignFile shard = open_named(files, folder / shard_name, open_single);
      const Value root = whole.absorb(shard);
      for (const auto& [key, tensor] : entries_in(root) ? *entries_in(root) : Map{}) tensors.set(key, tensor);
      whole.format = shard.format + ", sharded";
      whole.config = shard.config;
    }
    if (!tensors.find(name)) fail(ErrorCode::damaged, "{} lacks the tensor {}", shard_name, to_string(name));
  }
  if (opened.empty()) fail(ErrorCode::damaged, "the index lists no tensor");
  whole.root = std::move(tensors);
  return whole;
}

}  // namespace

ForeignFile open_named(const FilePool& files, const Path& path, OpenForeign open) {
  const Path name = path.filename();
  ForeignFile file = within_file(name, [&] { return open(files, path); });
  for (auto& check : file.checks)
    check = [name, check](const Tick& tick) { within_file(name, [&] { check(tick); }); };
  return file;
}

ForeignFile open_foreign_file(const FilePool& files, const Path& path) {
  const Source source = files.open(path);
  const std::string head = source->text(0, std::min<std::uint64_t>(source->size(), 4096));
  const bool is_index = trim(head).starts_with('{') && head.find('\0') == std::string::npos &&
                        head.find("\"weight_map\"") != std::string::npos;
  if (!is_index || source->size() > foreign_json_bytes) return parse_foreign_file(source);
  return open_shards(files, path.parent_path(),
                     parse_loose_json(source->text(0, source->size())).as<Map>().at("weight_map").as<Map>());
}

ForeignFile open_llmc_files(const FilePool& pool, const std::vector<Path>& files) {
  ForeignFile whole = open_named(pool, files.at(0), open_single);
  if (whole.format != "llm.c" || !whole.root.as<Map>().find("model"))
    fail(ErrorCode::unsupported, "{} is not an llm.c model file", files[0].filename().native());
  Map root = whole.root.as<Map>();
  std::uint64_t parameters = 0;
  for (const auto& [name, tensor] : root.at("model").as<Map>())
    parameters += element_count(tensor.as<SavedTensor>().shape);
  for (std::size_t rank = 0; rank + 1 < files.size(); ++rank) {
    const Value state = whole.absorb(open_named(pool, files[rank + 1], open_single));
    within_file(files[rank + 1].filename(), [&] {
      const Map& parts = state.as<Map>();
      const std::uint64_t moments =
          element_count(parts.at("optimizer").as<Map>().at("m").as<SavedTensor>().shape);
      if (parts.at("ranks") != Value(files.size() - 1))
        fail(ErrorCode::damaged, "there should be {} such files", describe(parts.at("ranks")));
      if (moments != parameters && moments != parameters / (files.size() - 1))
        fail(ErrorCode::damaged, "it is truncated: it has moments for {} of {} parameters", moments,
             parameters);
      if (rank > 0) root.set(fmt::format("rank_{}", rank), state);
      for (const auto& [key, part] : rank == 0 ? parts : Map{}) root.set(key, part);
    });
  }
  whole.root = std::move(root);
  return whole;
}

Map state_in(const Value& root) { return entries_in(root) ? *entries_in(root) : Map{{"value", root}}; }

std::shared_ptr<Contents> contents_of(ForeignFile file, CheckpointInfo info) {
  info.format = file.format;
  return std::make_shared<ForeignContents>(std::move(file), std::move(info));
}

}  // namespace ckpt::internal
