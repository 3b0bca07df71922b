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

#include "base/parallel.hpp"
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

constexpr std::size_t max_streaming_workers = 8;  // This keeps a streamed save under 64 MiB.
constexpr std::size_t low_memory_workers = 2;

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
    workers = writer.workers_ > 1 ? writer.workers_ + 1 : 1;
    writer.scratch_.resize(workers);
    if (!snapshot.staged) workers = std::min(workers, max_streaming_workers);
    if (low_memory) workers = std::min(workers, low_memory_workers);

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
    for_each_job(snapshot_.chunks, false, [&](std::span<const Slice> slices, std::size_t first, Scratch&) {
      for (const Slice& slice : slices) inspect(slice, first++);
    });
    combine_hashes();
  }

  // Writes the tensors that are `wanted` and not yet in a file. File 0 is written last.
  void write_file(const Path& path, std::size_t file, const std::function<bool(std::size_t)>& wanted) {
    std::vector<Slice> slices;
    for (const Slice& slice : snapshot_.chunks) {
      if (pieces_of(slice)[0].chunks.empty() && wanted(id_of(slice))) slices.push_back(slice);
    }
    std::vector<Chunk> chunks(slices.size());
    AppendFile data(fs_, path, writer_.ring_, low_memory_);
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

  Written written;
  std::size_t workers;

 private:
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

  // Copies as many leading slices out of the live tensors as the window holds, and returns those.
  std::span<Slice> fetch(std::span<Slice> slices) {
    const auto copy = [&] {
      slices = slices.first(writer_.transfer_.place_in_window(slices));
      writer_.transfer_.copy(slices, Direction::out_of_tensor, workers);
    };
    trainer_ ? trainer_->run(copy) : copy();
    return slices;
  }

  // Brings the slices into host memory, a window at a time, and works on them in parallel. Those that are
  // staged come last, so in the last pass the trainer need not wait for them.
  template <typename Work>
  void for_each_job(std::vector<Slice> slices, bool is_last_pass, const Work& work) {
    const auto live = static_cast<std::size_t>(std::ranges::count(slices, nullptr, &Slice::packed));
    for (std::size_t done = 0; done < slices.size();) {
      std::span<Slice> window = std::span(slices).subspan(done);
      if (done < live) {
        window = fetch(window.first(live - done));
      } else if (trainer_ && is_last_pass) {
        snapshot_.release_trainer(*trainer_);
      }
      const std::vector<Job> jobs = jobs_for(window);
      parallel_for(jobs.size(), workers, [&](std::size_t job, std::size_t worker) {
        std::unique_ptr<Scratch>& scratch = writer_.scratch_[worker];
        if (!scratch) scratch = std::make_unique<Scratch>();
        const auto [first, end] = jobs[job];
        work(window.subspan(first, end - first), done + first, *scratch);
        ++work_counts().disk;
      });
      done += window.size();
    }
    if (trainer_ && is_last_pass) snapshot_.release_trainer(*trainer_);
  }

  SnapshotWriter& writer_;
  Snapshot& snapshot_;
  FileSystem& fs_;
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
  if (bytes < window_bytes) return 0;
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
    reuse.link_files(fs, *earlier, next_path, pass.written, pass.workers);
    // Unchanged tensors get a file apart from those that change, so that the next checkpoint can link to it.
    if (reuse.is_worth_a_file())
      pass.write_file(next_path(), pass.written.files.size(),
                      [&](std::size_t id) { return reuse.is_unchanged(id); });
  }
  pass.write_file(file, 0, [](std::size_t) { return true; });
  return std::move(pass.written);
}

}  // namespace ckpt::internal
