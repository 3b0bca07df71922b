// Runs the chunk codec on one thread over the tensors of a checkpoint, and prints the seconds that it takes
// to encode and to decode them.
#include <fmt/format.h>

#include "ckpt/ckpt.hpp"
#include "formats/native/chunk_codec.hpp"
#include "formats/simd.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"
#include "measure.hpp"

namespace {

using namespace ckpt;
using namespace ckpt::internal;

struct Sample {
  DType dtype;
  std::span<std::byte> raw;
  EncodedChunk encoded{};
};

void measure(const char* path) {
  const Checkpoint checkpoint = Store(path).open();
  const Value state = checkpoint.load(checkpoint.state());
  std::vector<Sample> samples;
  std::size_t total = 0;
  for_each_leaf(state, "", [&](const std::string& /*path*/, const Value& leaf) {
    const auto* view = leaf.get_if<TensorView>();
    const std::size_t size = view ? byte_size(view->dtype, view->shape) : 0;
    for (std::size_t offset = 0; offset < size; offset += chunk_bytes)
      samples.push_back(
          {view->dtype,
           {static_cast<std::byte*>(view->data) + offset, std::min(chunk_bytes, size - offset)}});
    total += size;
  });
  Bytes stored(total + ChunkEncoder::spare_bytes);
  ChunkEncoder encoder;
  ChunkDecoder decoder;
  const double encoding = seconds_for([&] {
    std::byte* next = stored.data();
    for (Sample& it : samples) next += (it.encoded = encoder.encode(it.dtype, it.raw, next)).size;
  });
  const double decoding = seconds_for([&] {
    const std::byte* next = stored.data();
    for (const Sample& it : samples)
      decoder.decode(it.encoded.encoding, {std::exchange(next, next + it.encoded.size), it.encoded.size},
                     it.raw.size(), it.raw.data());
  });
  fmt::print("{} {}\n", encoding, decoding);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 2 && argc != 3)
      throw std::runtime_error("usage: ckpt-bench-codec CHECKPOINT [portable|avx2|avx512]");
    if (argc == 3) limit_instructions(instructions_named(argv[2]));
    measure(argv[1]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ckpt-bench-codec: %s\n", error.what());
    return 1;
  }
}
