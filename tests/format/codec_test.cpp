#include <cmath>
#include <random>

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

}  // namespace

TEST_CASE(
    "every set of instructions writes the same sliced code, and reads it, whatever the sample has missed") {
  std::mt19937 random(3);
  int encoded = 0;
  for (int round = 0; round < 150; ++round) {
    const Bytes plane = exponents(random, 400 + random() % (round % 5 == 0 ? 30'000 : 600));
    const Histogram sample =
        histogram_of(std::span(plane).first(std::min<std::size_t>(plane.size(), 20 + random() % 2000)));
    Bytes first;
    for (const sliced::Kernels& kernels : sliced::usable_kernels()) {
      SlicedCoder coder(kernels);
      Bytes stored(plane.size()), decoded(plane.size() + 8);
      const auto size = coder.encode(plane, sample, stored);
      if (!size) continue;
      stored = Bytes(stored.begin(), stored.begin() + static_cast<std::ptrdiff_t>(*size));
      if (first.empty()) {
        first = stored;
        ++encoded;
      }
      REQUIRE((is_sliced(stored) && stored == first));
      REQUIRE(coder.decode(stored, std::span(decoded).first(plane.size())));
      REQUIRE(std::ranges::equal(plane, std::span(decoded).first(plane.size())));
      Bytes tight(*size - 1);
      REQUIRE(!coder.encode(plane, sample, tight));
      REQUIRE(
          !coder.decode(std::span(stored).first(random() % *size), std::span(decoded).first(plane.size())));
      for (int flips = 0; flips < 5; ++flips) {  // for the sanitizers
        stored[random() % (flips % 2 ? *size : 30)] ^= static_cast<std::byte>(1 << random() % 8);
        coder.decode(stored, std::span(decoded).first(plane.size()));
      }
    }
  }
  CHECK(encoded > 100);
}

TEST_CASE("the sliced code comes within a tenth of a bit of the entropy, also with its deepest tree") {
  std::mt19937 random(4);
  Bytes plane(200'000), stored(2 * plane.size()), decoded(plane.size() + 8);
  for (std::byte& it : plane)
    it = static_cast<std::byte>(127 + std::ilogb(std::normal_distribution<float>()(random)));
  double bits = 0;
  for (const double count : histogram_of(plane)) bits -= count > 0 ? count * std::log2(count / 200'000) : 0;
  CHECK(8.0 * static_cast<double>(SlicedCoder().encode(plane, histogram_of(plane), stored).value()) <
        bits + 20'000);

  Histogram lopsided{};
  for (std::size_t value = 0; value < 31; ++value) lopsided[100 + value] = 1U << value;
  std::ranges::fill(std::span(plane).first(9000), std::byte{100});
  stored.resize(SlicedCoder().encode(plane, lopsided, stored).value());
  REQUIRE(SlicedCoder().decode(stored, std::span(decoded).first(plane.size())));
  CHECK(std::ranges::equal(plane, std::span(decoded).first(plane.size())));
}

TEST_CASE("runs of zeros within trained numbers, as of unused embedding rows, take next to no room") {
  std::vector<float> numbers = ToyTrainer::weights_at(0, chunk_bytes / 4);
  std::ranges::fill(std::span(numbers).subspan(10'000, 240'000), 0);
  Bytes stored(chunk_bytes + ChunkEncoder::spare_bytes);
  CHECK(ChunkEncoder().encode(DType::float32, std::as_bytes(std::span(numbers)), stored.data()).size <
        chunk_bytes / 10);
}
