#include <cmath>
#include <random>

#include "formats/simd.hpp"
#include "support/toy_trainer.hpp"

namespace {

Histogram histogram_of(ByteSpan plane) {
  Histogram counts{};
  for (const std::byte it : plane) ++counts[static_cast<std::size_t>(it)];
  return counts;
}

Bytes exponents(std::mt19937& random, std::size_t size) {
  const unsigned top = random() % 256;
  std::geometric_distribution<unsigned> below(std::uniform_real_distribution(0.2, 0.6)(random));
  Bytes plane(size);
  for (std::byte& it : plane)
    it = static_cast<std::byte>(random() % 1000 == 0 ? random() : top - std::min(top, below(random)));
  return plane;
}

template <typename Test>
void for_each_set_of_instructions(const Test& test) {
  const ScopeExit lift_limit([] { limit_instructions(Instructions::avx512); });
  for (const Instructions best : {Instructions::portable, Instructions::avx2, Instructions::avx512}) {
    limit_instructions(best);
    CAPTURE(best);
    test();
  }
}

sliced::Scratch sliced_lists;

// The result has no spare capacity, so that the sanitizers see a read past its end.
std::optional<Bytes> encode_plane(ByteSpan plane, const Histogram& sample, std::size_t room) {
  Bytes out(room + sliced::slack);
  const auto size = sliced::encode(plane, sample, std::span(out).first(room), sliced_lists);
  if (!size) return std::nullopt;
  return Bytes(out.data(), out.data() + *size);
}

std::optional<Bytes> decode_plane(ByteSpan stored, std::size_t size) {
  Bytes plane(size + sliced::slack);
  sliced::Decoder decoder;
  bool is_sound = decoder.start(stored);
  for (std::size_t done = 0; is_sound && done < size; done += sliced::block_bytes)
    is_sound =
        decoder.read_block({plane.data() + done, std::min(sliced::block_bytes, size - done)}, sliced_lists);
  plane.resize(size);
  return is_sound && decoder.is_at_end() ? std::optional(plane) : std::nullopt;
}

}  // namespace

TEST_CASE(
    "every set of instructions writes the same sliced code, and reads it, whatever the sample has missed") {
  std::mt19937 random(3);
  int encoded = 0;
  for (int round = 0; round < 150; ++round) {
    const Bytes plane = exponents(random, 400 + random() % (round % 5 == 0 ? 30'000 : 600));
    const Histogram sample =
        histogram_of(std::span(plane).first(std::min<std::size_t>(plane.size(), 20 + random() % 2000)));
    const auto stored = encode_plane(plane, sample, plane.size());
    if (!stored) continue;
    ++encoded;
    for_each_set_of_instructions([&] {
      REQUIRE(encode_plane(plane, sample, stored->size()) == stored);
      REQUIRE(decode_plane(*stored, plane.size()) == plane);
      REQUIRE(!encode_plane(plane, sample, stored->size() - 1));
      REQUIRE(!decode_plane(std::span(*stored).first(random() % stored->size()), plane.size()));
      Bytes damaged = *stored;
      for (int flips = 0; flips < 5; ++flips) {  // for the sanitizers
        damaged[random() % (flips % 2 ? damaged.size() : 30)] ^= static_cast<std::byte>(1 << random() % 8);
        decode_plane(damaged, plane.size());
      }
    });
  }
  CHECK(encoded > 100);
}

TEST_CASE("the sliced code comes within a tenth of a bit of the entropy, also with its deepest tree") {
  std::mt19937 random(4);
  Bytes plane(200'000);
  for (std::byte& it : plane)
    it = static_cast<std::byte>(127 + std::ilogb(std::normal_distribution<float>()(random)));
  double bits = 0;
  for (const double count : histogram_of(plane)) bits -= count > 0 ? count * std::log2(count / 200'000) : 0;
  CHECK(8.0 * static_cast<double>(encode_plane(plane, histogram_of(plane), plane.size()).value().size()) <
        bits + 20'000);

  Histogram lopsided{};
  for (std::size_t value = 0; value < 31; ++value) lopsided[100 + value] = 1U << value;
  std::ranges::fill(std::span(plane).first(9000), std::byte{100});
  for_each_set_of_instructions([&] {
    CHECK(decode_plane(encode_plane(plane, lopsided, 2 * plane.size()).value(), plane.size()) == plane);
  });
}

TEST_CASE("every set of instructions writes the same chunk, and decodes it to any address with its hash") {
  std::mt19937 random(5);
  ChunkEncoder encoder;
  ChunkDecoder decoder;
  for (int round = 0; round < 60; ++round) {
    const DType dtype = std::array{DType::uint8, DType::bfloat16, DType::float32, DType::float64}[round % 4];
    const std::size_t width = size_of(dtype), count = 1 + random() % (round % 3 == 0 ? 40'000 : 700);
    // Each plane is noise, exponents or zeros, and so is stored raw, sliced or by zstd.
    Bytes raw(width * count);
    for (std::size_t plane = 0; plane < width; ++plane) {
      const Bytes skewed = exponents(random, count);
      const auto kind = random() % 3;
      for (std::size_t number = 0; number < count && kind > 0; ++number)
        raw[number * width + plane] = kind == 1 ? skewed[number] : static_cast<std::byte>(random());
    }
    std::optional<Bytes> first;
    for_each_set_of_instructions([&] {
      Bytes out(raw.size() + ChunkEncoder::spare_bytes);
      const auto [encoding, size] = encoder.encode(dtype, raw, out.data());
      const Bytes stored(out.data(), out.data() + size);
      REQUIRE(first.value_or(stored) == stored);
      first = stored;
      const std::size_t offset = random() % 64;
      Bytes decoded(offset + raw.size());
      Hasher hasher;
      decoder.decode(encoding, stored, raw.size(), decoded.data() + offset, &hasher);
      REQUIRE(std::ranges::equal(std::span(decoded).subspan(offset), raw));
      REQUIRE(hasher.hash() == hash_of(raw));
    });
  }
}

TEST_CASE("runs of zeros within trained numbers, as of unused embedding rows, take next to no room") {
  std::vector<float> numbers = ToyTrainer::weights_at(0, chunk_bytes / 4);
  std::ranges::fill(std::span(numbers).subspan(10'000, 240'000), 0);
  Bytes stored(chunk_bytes + ChunkEncoder::spare_bytes);
  CHECK(ChunkEncoder().encode(DType::float32, std::as_bytes(std::span(numbers)), stored.data()).size <
        chunk_bytes / 10);
}
