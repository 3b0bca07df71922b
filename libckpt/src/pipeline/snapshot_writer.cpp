#include "pipeline/snapshot_writer.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "formats/native/wire.hpp"
#include "formats/tree/box.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/numbers.hpp"
#include "fs/files.hpp"
#include "pipeline/parallel.hpp"

namespace ckpt::internal {
namespace {

constexpr std::size_t max_streaming_workers = 8;  // keeps a streamed save under 64 MiB
constexpr std::size_t frugal_workers = 2;
constexpr std::uint64_t writeback_bytes = std::uint64_t{4} << 20;

// Takes encoded chunks from many threads, in whatever order they finish.
class DataFile {
 public:
  DataFile(FileSystem& fs, const Path& path, bool frugal) : file_(fs.create(path)), frugal_(frugal) {
    append(bytes_of(file_header(data_magic)));
  }

  std::uint64_t append(ByteSpan bytes) {
    std::unique_lock guard(mutex_);
    const std::uint64_t offset = size_;
    write_all(*file_, bytes);
    size_ += bytes.size();
    const std::uint64_t whole = size_ / writeback_bytes * writeback_bytes;
    const std::uint64_t start = std::exchange(handed_over_, whole);
    if (start == whole) return offset;
    if (frugal_) {
      file_->evict(start, whole - start);
    } else {
      guard.unlock();
      file_->start_writeback(start, whole - start);
    }
    return offset;
  }

  std::uint64_t finish() {
    file_->sync();
    file_->close();
    return size_;
  }

 private:
  std::unique_ptr<WritableFile> file_;
  bool frugal_;
  std::mutex mutex_;
  std::uint64_t size_ = 0;
  std::uint64_t handed_over_ = 0;
};

std::vector<TensorRecord> tensor_records(const Snapshot& snapshot, std::span<const Chunk> chunks,
                                         std::span<const Hash128> hashes) {
  std::vector<TensorRecord> records;
  records.reserve(snapshot.tensors.size());
  std::size_t next = 0;
  for (std::size_t id = 0; id < snapshot.tensors.size(); ++id) {
    const TensorView& tensor = snapshot.tensors[id];
    records.push_back({tensor.dtype, tensor.whole_shape(), {}});
    const std::size_t count = chunk_count(byte_size(tensor.dtype, tensor.shape));
    if (count == 0 || !snapshot.is_written[id]) continue;
    const auto own = chunks.subspan(next, count);
    records.back().pieces.push_back({.offset = box_of(tensor).offset,
                                     .shape = tensor.shape,
                                     .hash = combine(hashes.subspan(next, count)),
                                     .chunks = {own.begin(), own.end()}});
    next += count;
  }
  return records;
}

}  // namespace

Written SnapshotWriter::write(Snapshot& snapshot, FileSystem& fs, const Path& file, bool frugal) {
  std::size_t workers = snapshot.staged ? workers_ : std::min(workers_, max_streaming_workers);
  if (frugal) workers = std::min(workers, frugal_workers);
  scratch_.resize(workers_);

  DataFile data(fs, file, frugal);
  std::vector<Chunk> chunks(snapshot.chunks.size());
  std::vector<Hash128> hashes(snapshot.chunks.size());
  std::atomic<bool> has_nan = false;

  const auto write_chunks = [&](std::size_t first, std::size_t end, Scratch& scratch) {
    std::size_t used = 0;
    for (std::size_t next = first; next < end; ++next) {
      const Slice& slice = snapshot.chunks[next];
      const ByteSpan raw(slice.packed, slice.size);
      hashes[next] = hash_of(raw);
      if (contains_nan(slice.tensor->dtype, raw)) has_nan = true;
      std::byte* out = scratch.encoded.data() + used;
      const auto [encoding, size] = scratch.encoder.encode(slice.tensor->dtype, raw, out);
      chunks[next] = {used, static_cast<std::uint32_t>(size), encoding, checksum_of({out, size})};
      used += size;
    }
    const std::uint64_t offset = data.append({scratch.encoded.data(), used});
    for (std::size_t next = first; next < end; ++next) chunks[next].offset += offset;
  };

  for (std::size_t done = 0; done < chunks.size();) {
    std::span<Slice> window = std::span(snapshot.chunks).subspan(done);
    if (!snapshot.staged) {
      window = window.first(transfer_.place_in_window(window));
      transfer_.copy(window, Direction::out_of_tensor, workers);
    }
    const std::vector<Job> jobs = jobs_for(window);
    parallel_for(jobs.size(), workers, [&](std::size_t job, std::size_t worker) {
      if (!scratch_[worker]) scratch_[worker] = std::make_unique<Scratch>();
      write_chunks(done + jobs[job].first, done + jobs[job].end, *scratch_[worker]);
    });
    done += window.size();
  }
  return {{{file.filename(), data.finish()}}, tensor_records(snapshot, chunks, hashes), has_nan};
}

void write_index(const Written& written, std::string_view trees, FileSystem& fs, const Path& folder,
                 Manifest& manifest) {
  std::vector<std::string> names;
  for (const FileEntry& file : written.files) {
    names.push_back(file.name);
    manifest.files.push_back(file);
  }
  const std::string index = encode_index(names, written.tensors, trees);
  write_file(fs, folder / index_name, index);
  manifest.files.push_back({std::string(index_name), index.size(), checksum_of(bytes_of(index))});
  manifest.index = index_name;
  for (const TensorRecord& tensor : written.tensors)
    manifest.tensor_bytes += byte_size(tensor.dtype, tensor.shape);
  if (written.has_nan) manifest.metadata.finite = false;
}

}  // namespace ckpt::internal
