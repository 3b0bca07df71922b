#include <algorithm>
#include <bit>

#include "ckpt/torch.hpp"

namespace ckpt {
namespace {

// This is the finalizer of SplitMix64.
std::uint64_t mix_bits(std::uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

// A Feistel network gives a permutation without a table, so even a billion samples need no memory, and a
// resume takes no time. The results must never change, because runs in progress depend on their order.
std::uint64_t shuffled(std::uint64_t position, std::uint64_t size, std::uint64_t key) {
  constexpr std::uint64_t rounds = 8;
  const int half = std::max((static_cast<int>(std::bit_width(size - 1)) + 1) / 2, 3);
  const std::uint64_t mask = (std::uint64_t{1} << half) - 1;
  do {
    for (std::uint64_t round = 0; round < rounds; ++round) {
      const std::uint64_t right = position & mask;
      position = right << half | ((position >> half ^ mix_bits(key + (right * rounds + round))) & mask);
    }
  } while (position >= size);
  return position;
}

}  // namespace

ShuffleSampler::ShuffleSampler(std::size_t size, const Progress& at, std::uint64_t seed)
    : size_(size), at_(&at), seed_(seed) {}

void ShuffleSampler::reset(std::optional<std::size_t> new_size) {
  size_ = new_size.value_or(size_);
  position_.reset();
}

std::optional<std::vector<std::size_t>> ShuffleSampler::next(std::size_t batch_size) {
  if (batch_size == 0) throw Error(ErrorCode::invalid_argument, "the batch size is 0");
  const auto ranks = static_cast<std::size_t>(std::max<std::int64_t>(at_->world_size, 1));
  if (!position_) {
    epoch_ = at_->epoch;
    const auto samples = static_cast<std::size_t>(at_->epoch_samples);
    position_ = samples > 0 ? samples : static_cast<std::size_t>(at_->batch_index) * batch_size * ranks;
  }
  std::size_t& position = *position_;
  if (position >= size_) return std::nullopt;
  const std::uint64_t key = mix_bits(mix_bits(seed_ + 1) + static_cast<std::uint64_t>(epoch_));
  std::vector<std::size_t> indices(std::min(batch_size, (size_ - position + ranks - 1) / ranks));
  for (std::size_t& index : indices) {
    index = shuffled((position + static_cast<std::size_t>(at_->rank)) % size_, size_, key);
    position += ranks;
  }
  return indices;
}

void ShuffleSampler::save(torch::serialize::OutputArchive& /*archive*/) const {}
void ShuffleSampler::load(torch::serialize::InputArchive& /*archive*/) {}

}  // namespace ckpt
