#include "pipeline/snapshot_writer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <utility>

#include "base/work.hpp"
#include "formats/native/wire.hpp"
#include "formats/tree/box.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/numbers.hpp"
#include "fs/file_system.hpp"
#include "pipeline/append_file.hpp"
#include "pipeline/snapshot.hpp"
#include "pipeline/transfer.hpp"
#include "pipeline/written.hpp"

namespace ckpt::internal {
namespace {

// These keep a save within 64 MiB beyond its staging memory. Either number of workers outruns any disk.
constexpr std::size_t max_workers = 12;
constexpr std::size_t max_streaming_workers = 10;
constexpr std::size_t low_memory_workers = 2;

constexpr std::uint64_t least_staged_part = std::uint64_t{16} << 20;

}  // namespace

// Holds the state of writing one snapshot.
// Invariant: a piece in `written` has chunks only once it is stored in a file.
class SnapshotWriter::Pass {
 public:
  Pass(SnapshotWriter& writer, Snapshot& snapshot, FileSystem& fs, bool low_memory, Handover* trainer)
      : writer_(writer),
        snapshot_(snapshot),
        fs_(fs),
        low_memory_(low_memory),
        trainer_(trainer),
        hashes_(snapshot.chunks.size()) {
    // One worker is added, because one is usually waiting for the disk.
    workers_ = writer.workers_ > 1 ? writer.workers_ + 1 : 1;
    workers_ = std::min(workers_, snapshot.staged ? max_workers : max_streaming_workers);
    writer.scratch_.resize(std::max(writer.scratch_.size(), workers_));
    if (low_memory) workers_ = std::min(workers_, low_memory_workers);

    written.files.emplace_back();
    written.tensors.reserve(snapshot.tensors.size());
    for (const TensorView& tensor : snapshot.tensors)
      written.tensors.push_back({tensor.dtype, tensor.whole_shape(), {}});
    for (const Slice& slice : snapshot.chunks) {
      if (slice.offset == 0)
        pieces_of(slice).push_back({.offset = box_of(*slice.tensor).offset, .shape = slice.tensor->shape});
    }
  }

  // Hashes every chunk and looks for NaN, without writing anything.
  void inspect_all() {
    std::vector<Slice> all = snapshot_.chunks;
    for_each_job(all, false, [&](std::span<const Slice> slices, std::size_t first, Scratch&) {
      for (const Slice& slice : slices) inspect(slice, first++);
    });
    combine_hashes();
  }

  // Writes the tensors that are `wanted` and not yet in a file. File 0 is written last.
  void write_file(const Path& path, std::size_t file, const std::function<bool(std::size_t)>& wanted) {
    std::vector<Slice> slices;
    slices.reserve(snapshot_.chunks.size());
    for (const Slice& slice : snapshot_.chunks) {
      if (pieces_of(slice)[0].chunks.empty() && wanted(id_of(slice))) slices.push_back(slice);
    }
    std::vector<Chunk> chunks(slices.size());
    AppendFile data(fs_, path, writer_.ring_, ring_bytes(), low_memory_);
    data.append(bytes_of(file_header(data_magic)));
    for_each_job(slices, file == 0, [&](std::span<const Slice> own, std::size_t first, Scratch& scratch) {
      std::size_t used = 0, next = first;
      for (const Slice& slice : own) {
        // If inspect_all() has not run, this file holds every chunk in order, so `next` is also the chunk's
        // position in the snapshot.
        if (!is_inspected_) inspect(slice, next);
        std::byte* out = scratch.encoded.data() + used;
        const auto [encoding, size] =
            scratch.encoder.encode(slice.tensor->dtype, {slice.packed, slice.size}, out);
        chunks[next++] = {used, static_cast<std::uint32_t>(size), encoding, checksum_of({out, size})};
        used += size;
      }
      const std::uint64_t offset = data.append({scratch.encoded.data(), used});
      for (Chunk& chunk : std::span(chunks).subspan(first, own.size())) chunk.offset += offset;
    });
    written.files.resize(std::max(written.files.size(), file + 1));
    written.files[file] = {path.filename(), data.finish()};
    for (std::size_t next = 0; next < slices.size(); ++next) {
      Piece& piece = pieces_of(slices[next])[0];
      piece.file = file;
      piece.chunks.push_back(chunks[next]);
    }
    if (!is_inspected_) combine_hashes();
  }

  // Moves the piece of each box into the record of its tensor.
  Written finish() {
    const std::size_t count = snapshot_.is_written.size();
    for (std::size_t id = count; id < written.tensors.size(); ++id)
      written.tensors[snapshot_.whole_of(id)].pieces.push_back(std::move(written.tensors[id].pieces[0]));
    written.tensors.resize(count);
    return std::move(written);
  }

  Written written;

 private:
  // Large writes pay only for a large state, and a streamed save needs room for its other buffers.
  std::size_t ring_bytes() const {
    if (low_memory_) return 0;
    return std::clamp<std::size_t>(snapshot_.bytes / 16, 4 * chunk_bytes,
                                   (snapshot_.staged ? 24 : 12) * chunk_bytes);
  }

  std::size_t id_of(const Slice& slice) const {
    return static_cast<std::size_t>(slice.tensor - snapshot_.tensors.data());
  }
  std::vector<Piece>& pieces_of(const Slice& slice) { return written.tensors[id_of(slice)].pieces; }

  void inspect(const Slice& slice, std::size_t chunk) {
    const ByteSpan raw(slice.packed, slice.size);
    hashes_[chunk] = hash_of(raw);
    if (contains_nan(slice.tensor->dtype, raw)) has_nan_ = true;
  }

  void combine_hashes() {
    std::span<const Hash128> rest = hashes_;
    for (TensorRecord& tensor : written.tensors) {
      if (tensor.pieces.empty()) continue;
      const std::size_t count = chunk_count(byte_size(tensor.dtype, tensor.pieces[0].shape));
      tensor.pieces[0].hash = combine(rest.first(count));
      rest = rest.subspan(count);
    }
    written.has_nan = has_nan_;
    is_inspected_ = true;
  }

  // Works on the slices in parallel, and streams those that are not staged. The staged ones come last, so in
  // the last pass the trainer need not wait for them.
  template <typename Work>
  void for_each_job(std::span<Slice> slices, bool is_last_pass, const Work& work) {
    const auto run = [&](std::size_t first, std::size_t end) {
      const std::span<Slice> part = slices.subspan(first, end - first);
      writer_.stream_.run(part, Direction::out_of_tensor, workers_, [&](Job job, std::size_t worker) {
        std::unique_ptr<Scratch>& scratch = writer_.scratch_[worker];
        if (!scratch) scratch = std::make_unique<Scratch>();
        work(job.of(part), first + job.first, *scratch);
        ++work_counts().disk;
      });
    };
    const auto live = static_cast<std::size_t>(std::ranges::count(slices, nullptr, &Slice::packed));
    if (live > 0) trainer_ ? trainer_->run([&] { run(0, live); }) : run(0, live);
    if (trainer_ && is_last_pass) snapshot_.release_trainer(*trainer_);
    run(live, slices.size());
  }

  SnapshotWriter& writer_;
  Snapshot& snapshot_;
  FileSystem& fs_;
  std::size_t workers_;
  bool low_memory_;
  Handover* trainer_;
  std::vector<Hash128> hashes_;
  std::atomic<bool> has_nan_ = false;
  bool is_inspected_ = false;
};

std::uint64_t SnapshotWriter::stage_part(Snapshot& snapshot, std::uint64_t max_bytes,
                                         std::uint64_t spare_bytes) {
  const std::span<Slice> part = staging.last_that_fit(snapshot.chunks, max_bytes, spare_bytes);
  const std::uint64_t bytes = total_bytes(part);
  if (bytes < least_staged_part) return 0;
  staging.place(part);
  transfer_.copy(part, Direction::out_of_tensor, workers_);
  return bytes;
}

Written SnapshotWriter::write(Snapshot& snapshot, FileSystem& fs, const Path& file, bool low_memory,
                              EarlierSave* earlier, Handover* trainer) {
  Pass pass(*this, snapshot, fs, low_memory, trainer);
  if (earlier && earlier->may_match) {
    const auto next_path = [&] {
      return file.parent_path() / fmt::format("{}-{}.data", file.stem().native(), pass.written.files.size());
    };
    pass.inspect_all();
    Reuse reuse(earlier->written, pass.written.tensors);
    reuse.link_files(fs, *earlier, next_path, pass.written);
    // Unchanged tensors get a file apart from those that change, so that the next checkpoint can link to it.
    if (reuse.is_worth_a_file())
      pass.write_file(next_path(), pass.written.files.size(),
                      [&](std::size_t id) { return reuse.is_unchanged(id); });
  }
  pass.write_file(file, 0, [](std::size_t) { return true; });
  return pass.finish();
}

}  // namespace ckpt::internal
