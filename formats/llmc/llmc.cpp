#include "formats/llmc/llmc.hpp"

#include <algorithm>
#include <array>

#include "formats/fail.hpp"
#include "formats/tree/layout.hpp"

namespace ckpt::internal {
namespace {

constexpr std::int32_t model_magic = 20240326;
constexpr std::int32_t state_magic = 20240527;
constexpr std::uint64_t llmc_header_bytes = 1024;
constexpr std::uint64_t mt19937_bytes = 2520;
constexpr std::uint64_t longest_shuffle_bytes = std::uint64_t{64} << 20;

// Adds tensors to a ForeignFile that lie one after another in the source.
class TensorSequence {
 public:
  TensorSequence(Source source, ForeignFile& file) : source_(std::move(source)), file_(file) {}

  SavedTensor next(DType dtype, const Shape& shape) {
    const auto bytes = checked_byte_size(dtype, shape);
    if (!bytes) fail(ErrorCode::damaged, "its header gives impossible sizes");
    const Source storage = part_of(source_, position, *bytes);
    position += *bytes;
    return file_.add({storage, dtype, shape});
  }

  std::uint64_t position = llmc_header_bytes;

 private:
  Source source_;
  ForeignFile& file_;
};

std::int64_t header_field(const Source& source, std::uint64_t index) {
  return source->number<std::int32_t>(4 * index);
}
std::int64_t wide_header_field(const Source& source, std::uint64_t index) {
  return source->number<std::int64_t>(4 * index);
}

void parse_llmc_model(const Source& source, ForeignFile& file) {
  const std::int64_t version = header_field(source, 1);
  if (version != 3 && version != 5)
    fail(ErrorCode::unsupported,
         "it is an llm.c model of version {}; 3 (float32) and 5 (bfloat16) can be read", version);
  const std::int64_t context = header_field(source, 2), layers = header_field(source, 4);
  const std::int64_t width = header_field(source, 6), padded = header_field(source, 7);
  file.config = Map{{"max_seq_len", context}, {"vocab_size", header_field(source, 3)},
                    {"num_layers", layers},   {"num_heads", header_field(source, 5)},
                    {"channels", width},      {"padded_vocab_size", padded}};
  const Shape per_layer{layers, width};
  const std::array<std::pair<const char*, Shape>, 16> shapes{{{"wte", {padded, width}},
                                                              {"wpe", {context, width}},
                                                              {"ln1w", per_layer},
                                                              {"ln1b", per_layer},
                                                              {"qkvw", {layers, 3 * width, width}},
                                                              {"qkvb", {layers, 3 * width}},
                                                              {"attprojw", {layers, width, width}},
                                                              {"attprojb", per_layer},
                                                              {"ln2w", per_layer},
                                                              {"ln2b", per_layer},
                                                              {"fcw", {layers, 4 * width, width}},
                                                              {"fcb", {layers, 4 * width}},
                                                              {"fcprojw", {layers, width, 4 * width}},
                                                              {"fcprojb", per_layer},
                                                              {"lnfw", {width}},
                                                              {"lnfb", {width}}}};
  TensorSequence sequence(source, file);
  Map model;
  for (const auto& [name, shape] : shapes)
    model.set(name, sequence.next(version == 3 ? DType::float32 : DType::bfloat16, shape));
  if (sequence.position != source->size())
    fail(ErrorCode::damaged, "it has {} bytes, and its header accounts for {}", source->size(),
         sequence.position);
  file.root = Map{{"model", std::move(model)}};
}

// The header does not say where the optimizer's moments end. They are followed by two lists of int32, each
// preceded by its 64-bit length, and by a generator's state. So this searches backwards from the end for
// lengths that fit, and returns those of the two lists.
std::pair<std::int64_t, std::int64_t> shuffle_lengths(const Source& source) {
  source->require(llmc_header_bytes, mt19937_bytes);
  const std::uint64_t end = source->size() - mt19937_bytes;
  const std::uint64_t size = std::min(end - llmc_header_bytes, longest_shuffle_bytes);
  const std::string tail = source->text(end - size, size);
  const auto is_list = [&](std::uint64_t before_end, std::uint64_t length) {
    std::uint64_t stated = 0;
    std::memcpy(&stated, tail.data() + size - before_end - 4 * length - 8, 8);
    return stated == length;
  };
  int tries = 8;  // the numbers in a permutation can pass for a length once or twice at most
  for (std::uint64_t samples = 1; 4 * samples + 8 <= size && tries > 0; ++samples) {
    if (!is_list(0, samples)) continue;
    --tries;
    for (std::uint64_t shards = 1; 4 * (samples + shards) + 16 <= size; ++shards) {
      if (is_list(4 * samples + 8, shards)) return {shards, samples};
    }
  }
  fail(ErrorCode::damaged, "it is truncated: the state of its shuffling is missing");
}

void parse_llmc_state(const Source& source, ForeignFile& file) {
  if (header_field(source, 1) != 1)
    fail(ErrorCode::unsupported, "it is an llm.c state of version {}; 1 can be read",
         header_field(source, 1));
  const bool has_master = header_field(source, 4) != 0, shuffles = header_field(source, 5) != 0;
  const auto [shards, samples] = shuffles ? shuffle_lengths(source) : std::pair<std::int64_t, std::int64_t>();
  const std::uint64_t shuffle_bytes =
      shuffles ? 4 * static_cast<std::uint64_t>(shards + samples) + 16 + mt19937_bytes : 0;
  const auto moment_bytes = static_cast<std::int64_t>(source->size() - llmc_header_bytes - shuffle_bytes);
  const std::int64_t per_parameter = has_master ? 12 : 8;
  if (moment_bytes == 0 || moment_bytes % per_parameter != 0)
    fail(ErrorCode::damaged, "it is truncated within its moments");
  const Shape shape{moment_bytes / per_parameter};

  TensorSequence sequence(source, file);
  Map optimizer;
  for (const char* name : {"m", "v"}) optimizer.set(name, sequence.next(DType::float32, shape));
  if (has_master) optimizer.set("master_weights", sequence.next(DType::float32, shape));
  Map loader{{"shard", wide_header_field(source, 30)}, {"sample", wide_header_field(source, 32)}};
  if (shuffles) {
    sequence.position += 8;
    loader.set("shard_indices", sequence.next(DType::int32, {shards}));
    sequence.position += 8;
    loader.set("intra_shard_indices", sequence.next(DType::int32, {samples}));
    loader.set("shuffle_rng", sequence.next(DType::uint8, {mt19937_bytes}));
  }
  file.root = Map{{"step", header_field(source, 10)},
                  {"ranks", header_field(source, 2)},
                  {"rank", header_field(source, 3)},
                  {"optimizer", std::move(optimizer)},
                  {"generators", Map{{"rng_state", wide_header_field(source, 20)},
                                     {"rng_state_last_update", wide_header_field(source, 22)}}},
                  {"loader", std::move(loader)}};
}

}  // namespace

bool is_llmc(std::string_view head) {
  std::int32_t magic = 0;
  std::memcpy(&magic, head.data(), std::min(head.size(), sizeof(magic)));
  return magic == model_magic || magic == state_magic;
}

ForeignFile parse_llmc(const Source& source) {
  source->require(0, llmc_header_bytes);
  ForeignFile file;
  file.format = "llm.c";
  if (header_field(source, 0) == model_magic) {
    parse_llmc_model(source, file);
  } else {
    parse_llmc_state(source, file);
  }
  return file;
}

}  // namespace ckpt::internal
