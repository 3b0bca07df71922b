#include "pipeline/tensor_reader.hpp"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <unordered_set>
#include <utility>

#include "base/host.hpp"
#include "base/work.hpp"
#include "formats/fail.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"
#include "pipeline/strided_copy.hpp"

namespace ckpt::internal {
namespace {

constexpr std::uint64_t part_bytes = std::uint64_t{8} << 20;

// These extra threads wait for direct reads, and so keep the disk's queue full.
constexpr std::size_t waiting_threads = 6;

// These keep a restore within 64 MiB. Tensors on a device need buffers besides.
constexpr std::size_t max_threads = 24;
constexpr std::size_t max_threads_for_devices = 14;

// A target in another layout is put together on the host, this much at a time. Each part may need all of the
// tensor to be decoded, so smaller parts would be slow.
constexpr std::uint64_t rearranged_bytes = std::uint64_t{256} << 20;

TensorView allocate(const SavedTensor& saved) {
  const std::uint64_t bytes = byte_size(saved.dtype, saved.shape);
  void* memory = std::malloc(std::max<std::uint64_t>(bytes, 1));
  if (!memory) fail(ErrorCode::out_of_memory, "there is no memory for {} ({} bytes)", describe(saved), bytes);
  return {.data = memory, .dtype = saved.dtype, .shape = saved.shape, .owner = {memory, std::free}};
}

TensorView packed_view(std::byte* data, DType dtype, const Shape& whole, const Box& box) {
  return {.data = data, .dtype = dtype, .shape = box.shape, .shard = Shard{whole, box.offset}};
}

// Returns the first chunk of the piece that holds an element of `wanted`, and the one after the last.
std::pair<std::uint64_t, std::uint64_t> chunks_holding(const Box& wanted, const Piece& piece, DType dtype) {
  const auto [first, end] = span_of(wanted, {piece.offset, piece.shape});
  return {static_cast<std::uint64_t>(first) * size_of(dtype) / chunk_bytes,
          chunk_count(static_cast<std::uint64_t>(end) * size_of(dtype))};
}

// Whether each of the tensor's pieces goes into a compact range of the target's memory.
bool suits_pieces(const TensorView& target, const TensorRecord& tensor) {
  return std::ranges::all_of(tensor.pieces, [&](const Piece& piece) {
    const auto wanted = intersection(box_of(target), {piece.offset, piece.shape});
    if (!wanted) return true;
    const TensorView part = part_of(target, *wanted);
    return wanted->shape == piece.shape ? streams_well(part) : is_row_major(part);
  });
}

}  // namespace

// Lists the chunks that one call reads. The vectors have one element per chunk.
struct TensorReader::Plan {
  std::deque<TensorView> parts;
  std::vector<StoredChunk> sources;
  std::vector<Slice> slices;
  std::vector<Hash128> hashes;
  bool decodes = true;
};

TensorReader::TensorReader(CheckpointFiles files, std::size_t workers)
    : files_(std::move(files)), workers_(workers), has_other_readers_(local_world_size() > 1) {}

void TensorReader::add_to_plan(Plan& plan, std::size_t id, const TensorView& target) {
  const Box box = box_of(target);
  // What other ranks read too goes through the page cache, so that the disk delivers it only once.
  const bool is_ours_alone = !has_other_readers_ || (target.shard && target.shard->copies == 1);
  for (const Piece& piece : index().tensors[id].pieces) {
    const auto wanted = intersection(box, {piece.offset, piece.shape});
    if (!wanted) continue;
    if (wanted->shape != piece.shape) {
      read_part(id, piece, *wanted, target);
      continue;
    }
    const TensorView& part =
        wanted->shape == target.shape ? target : plan.parts.emplace_back(part_of(target, *wanted));
    const std::uint64_t size = byte_size(part.dtype, part.shape);
    for (std::size_t chunk = 0; chunk < piece.chunks.size(); ++chunk) {
      const std::uint64_t offset = chunk * chunk_bytes;
      plan.sources.push_back({id, &piece, &piece.chunks[chunk], is_ours_alone && workers_ > 1});
      plan.slices.push_back({&part, offset, std::min<std::size_t>(chunk_bytes, size - offset)});
    }
  }
}

void TensorReader::decode_job(Plan& plan, ChunkFetcher& fetcher, Job job, std::byte* memory,
                              ChunkDecoder& decoder) {
  ByteSpan buffered;
  for (std::size_t next = job.first; next < job.end; ++next) {
    const auto [id, piece, chunk, may_bypass_cache] = plan.sources[next];
    if (buffered.empty()) buffered = fetcher.fetch({next, job.end}, memory);
    if (buffered.size() < chunk->size)
      fail(ErrorCode::damaged, "{} ends within the tensor {}", index().files[piece->file], path_of(id));
    const ByteSpan stored = buffered.first(chunk->size);
    buffered = buffered.subspan(chunk->size);
    if (checksum_of(stored) != chunk->checksum) {
      fail(ErrorCode::damaged, "the tensor {} does not match its checksum ({}, from byte {})", path_of(id),
           index().files[piece->file], chunk->offset);
    }
    if (!plan.decodes) continue;
    const Slice& slice = plan.slices[next];
    Hasher hasher;
    decoder.decode(chunk->encoding, stored, slice.size, slice.packed, &hasher);
    plan.hashes[next] = hasher.hash();
  }
}

void TensorReader::decode(Plan& plan) {
  const bool has_device =
      std::ranges::any_of(plan.slices, [](const Slice& it) { return it.tensor && it.tensor->device; });
  const bool waits = std::ranges::any_of(plan.sources, &StoredChunk::may_bypass_cache);
  const std::size_t threads =
      std::min(workers_ + (waits ? waiting_threads : 0), has_device ? max_threads_for_devices : max_threads);
  decoders_.resize(std::max(decoders_.size(), threads));
  std::byte* memory = stored_.reserve(std::bit_ceil(threads * ChunkFetcher::room), nullptr);
  plan.hashes.resize(plan.slices.size());
  ChunkFetcher fetcher(*files_.data, plan.sources);
  stream_.run(plan.slices, Direction::into_tensor, threads, [&](Job job, std::size_t worker) {
    if (!decoders_[worker]) decoders_[worker].emplace();
    decode_job(plan, fetcher, job, memory + worker * ChunkFetcher::room, *decoders_[worker]);
    ++work_counts().disk;
  });
}

// The checksums show only that the stored bytes are intact. The content hashes also show that decoding gave
// back the bytes that were encoded.
void TensorReader::check_hashes(const Plan& plan) const {
  for (std::size_t next = 0; next < plan.sources.size(); next += plan.sources[next].piece->chunks.size()) {
    const Piece& piece = *plan.sources[next].piece;
    if (combine(std::span(plan.hashes).subspan(next, piece.chunks.size())) != piece.hash) {
      fail(ErrorCode::damaged, "the tensor {} does not match its content hash",
           path_of(plan.sources[next].id));
    }
  }
}

std::string TensorReader::path_of(std::size_t id) const {
  const std::string path = path_of_tensor(index().state, id);
  return path.empty() ? fmt::format("#{}", id) : path;
}

void TensorReader::expect(const Plan& plan) {
  if (!files_.data->has_remote()) return;
  std::vector<std::pair<std::size_t, const Chunk*>> chunks;
  chunks.reserve(plan.sources.size());
  for (const StoredChunk& source : plan.sources) chunks.emplace_back(source.piece->file, source.chunk);
  files_.data->expect(chunks);
}

// Pieces that are needed only in part come first, because read() takes them first.
void TensorReader::expect(const TensorReads& reads) {
  if (!files_.data->has_remote()) return;
  Plan in_part, in_full;
  for (const auto& [saved, target] : reads) {
    for (const Piece& piece : index().tensors.at(saved.id).pieces) {
      const auto wanted = intersection(box_of(target), {piece.offset, piece.shape});
      if (!wanted) continue;
      Plan& plan = wanted->shape == piece.shape ? in_full : in_part;
      const auto [first, end] = chunks_holding(*wanted, piece, target.dtype);
      for (std::size_t chunk = first; chunk < end; ++chunk)
        plan.sources.push_back({saved.id, &piece, &piece.chunks.at(chunk)});
    }
  }
  expect(in_part);
  expect(in_full);
}

void TensorReader::read(const TensorReads& reads) {
  for (const auto& [wanted, target] : reads) {
    const std::size_t id = wanted.id;
    validate(target);
    const SavedTensor saved = index().saved_tensor(id);
    if (saved.dtype != target.dtype || saved.shape != target.whole_shape()) {
      fail(ErrorCode::mismatch, "{} is {} and can't be read into {}", path_of(id), describe(saved),
           describe(target));
    }
  }
  expect(reads);
  Plan plan;
  std::unordered_set<std::string> targets;
  for (const auto& [wanted, target] : reads) {
    if (!targets.insert(tie_key(target)).second) continue;
    if (target.device && !suits_pieces(target, index().tensors[wanted.id])) {
      read_by_way_of_host(wanted.id, target);
    } else {
      add_to_plan(plan, wanted.id, target);
    }
  }
  decode(plan);
  check_hashes(plan);
}

// Assembles a strided device tensor on the host first. Otherwise each chunk would move much of the target's
// memory to the host and back.
void TensorReader::read_by_way_of_host(std::size_t id, const TensorView& target) {
  HostBuffer buffer;
  for (const Box& box : compact_boxes(target, rearranged_bytes)) {
    const std::uint64_t size = byte_size(target.dtype, box.shape);
    std::byte* memory = buffer.reserve(size, nullptr);
    const TensorView packed = packed_view(memory, target.dtype, target.whole_shape(), box);
    Plan plan;
    add_to_plan(plan, id, packed);
    decode(plan);
    check_hashes(plan);
    const TensorView part = part_of(target, box);
    transfer_.copy({{Slice{&part, 0, size, memory}}}, Direction::into_tensor, 1);
  }
}

void TensorReader::read_chunks(std::size_t id, const Piece& piece, std::uint64_t first_byte,
                               std::span<std::byte> packed) {
  Plan plan;
  for (std::size_t done = 0; done < packed.size(); done += chunk_bytes) {
    plan.sources.push_back({id, &piece, &piece.chunks.at((first_byte + done) / chunk_bytes)});
    plan.slices.push_back(
        {nullptr, first_byte + done, std::min(chunk_bytes, packed.size() - done), packed.data() + done});
  }
  expect(plan);
  decode(plan);
}

// Decodes the chunks that hold the wanted elements, a few at a time, and copies those elements into `target`.
void TensorReader::read_part(std::size_t id, const Piece& piece, const Box& wanted,
                             const TensorView& target) {
  const std::size_t element = size_of(target.dtype);
  const Box whole_piece{piece.offset, piece.shape};
  const auto [first, end] = chunks_holding(wanted, piece, target.dtype);
  const std::uint64_t stop = std::min(end * chunk_bytes, byte_size(target.dtype, piece.shape));
  Bytes decoded;
  Bytes picked;
  for (std::uint64_t start = first * chunk_bytes; start < stop; start += part_bytes) {
    decoded.resize(std::min(part_bytes, stop - start));
    read_chunks(id, piece, start, decoded);
    std::byte* next = decoded.data();
    const auto pick = [&](const Box& run) {
      std::byte* data = std::exchange(next, next + byte_size(target.dtype, run.shape));
      const auto common = intersection(run, wanted);
      if (!common) return;
      const TensorView from = part_of(packed_view(data, target.dtype, target.whole_shape(), run), *common);
      const TensorView to = part_of(target, *common);
      picked.resize(byte_size(to.dtype, to.shape));
      transfer_.copy({{Slice{&from, 0, picked.size(), picked.data()}}}, Direction::out_of_tensor, 1);
      transfer_.copy({{Slice{&to, 0, picked.size(), picked.data()}}}, Direction::into_tensor, 1);
    };
    for_each_box(whole_piece, static_cast<std::int64_t>(start / element),
                 static_cast<std::int64_t>((start + decoded.size()) / element), pick);
  }
}

void TensorReader::read_range(std::size_t id, std::uint64_t first_byte, std::span<std::byte> packed) {
  const SavedTensor saved = index().saved_tensor(id);
  const std::vector<Piece>& pieces = index().tensors[id].pieces;
  if (pieces.size() == 1) {
    read_chunks(id, pieces[0], first_byte, packed);
    return;
  }
  const std::size_t element = size_of(saved.dtype);
  TensorReads reads;
  std::byte* next = packed.data();
  for_each_box({Shape(saved.shape.size(), 0), saved.shape}, static_cast<std::int64_t>(first_byte / element),
               static_cast<std::int64_t>((first_byte + packed.size()) / element), [&](const Box& run) {
                 reads.emplace_back(saved, packed_view(next, saved.dtype, saved.shape, run));
                 next += byte_size(saved.dtype, run.shape);
               });
  read(reads);
}

void TensorReader::plan_all(Plan& plan) {
  files_.data->check_all();
  for (std::size_t id = 0; id < index().tensors.size(); ++id) {
    const TensorRecord& tensor = index().tensors[id];
    add_to_plan(plan, id, plan.parts.emplace_back(TensorView{.dtype = tensor.dtype, .shape = tensor.shape}));
  }
  expect(plan);
}

void TensorReader::verify() {
  Plan plan;
  plan_all(plan);
  decode(plan);
  check_hashes(plan);
}

void TensorReader::check_stored() {
  Plan plan;
  plan.decodes = false;
  plan_all(plan);
  decode(plan);
}

Value load_tensors(const Value& saved, const std::function<void(const TensorReads&)>& read) {
  std::map<std::size_t, std::size_t> positions;
  TensorReads reads;
  Value loaded = map_leaves(saved, "", [&](const std::string& /*path*/, const Value& leaf) -> Value {
    const auto* tensor = leaf.get_if<SavedTensor>();
    if (!tensor) return leaf;
    const auto [position, is_new] = positions.try_emplace(tensor->id, reads.size());
    if (is_new) reads.emplace_back(*tensor, allocate(*tensor));
    return reads[position->second].second;
  });
  read(reads);
  return loaded;
}

}  // namespace ckpt::internal
