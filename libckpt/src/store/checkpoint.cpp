#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "formats/fail.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/numbers.hpp"
#include "store/open_checkpoint.hpp"

namespace ckpt {

using namespace internal;

namespace {

struct Tally {
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  long double sum = 0;
  std::uint64_t finite = 0;
  std::uint64_t nans = 0;
  std::uint64_t infinities = 0;

  void add(const Tally& other) {
    min = std::min(min, other.min);
    max = std::max(max, other.max);
    sum += other.sum;
    finite += other.finite;
    nans += other.nans;
    infinities += other.infinities;
  }
};

Tally tally_of(DType dtype, ByteSpan bytes) {
  Tally tally;
  const std::size_t width = number_width(dtype);
  for (std::size_t offset = 0; offset < bytes.size(); offset += width) {
    const double number = read_number(dtype, bytes.data() + offset);
    if (std::isfinite(number)) {
      tally.add({number, number, number, 1});
    } else {
      ++(std::isnan(number) ? tally.nans : tally.infinities);
    }
  }
  return tally;
}

}  // namespace

const CheckpointInfo& Checkpoint::info() const { return open_->info; }
const Map& Checkpoint::state() const { return open_->reader.index().state.as<Map>(); }
const Value& Checkpoint::config() const { return open_->reader.index().config; }

Value Checkpoint::load(const Value& saved) const {
  return with_context(info().id, [&] { return open_->reader.load(saved); });
}

void Checkpoint::read_into(const SavedTensor& saved, const TensorView& target) const {
  read_into({{saved, target}});
}

void Checkpoint::read_into(const std::vector<std::pair<SavedTensor, TensorView>>& reads) const {
  std::vector<ReadRequest> requests;
  requests.reserve(reads.size());
  for (const auto& [saved, target] : reads) requests.push_back({saved.id, target});
  with_context(info().id, [&] { open_->reader.read(requests); });
}

std::optional<TensorStats> Checkpoint::stats(const SavedTensor& saved) const {
  const DType dtype = open_->reader.index().saved_tensor(saved.id).dtype;
  if (!is_numeric(dtype)) return std::nullopt;
  std::size_t chunks = 0;
  for (const Piece& piece : open_->reader.index().tensors[saved.id].pieces) chunks += piece.chunks.size();
  // Summed in the order of the chunks, so that the mean does not depend on the threads.
  std::vector<Tally> tallies(chunks);
  with_context(info().id, [&] {
    open_->reader.scan(std::array{saved.id},
                       [&](std::size_t chunk, ByteSpan bytes) { tallies[chunk] = tally_of(dtype, bytes); });
  });
  Tally total;
  for (const Tally& tally : tallies) total.add(tally);
  if (total.finite == 0) return TensorStats{.nans = total.nans, .infinities = total.infinities};
  return TensorStats{total.min, total.max, static_cast<double>(total.sum / total.finite), total.nans,
                     total.infinities};
}

}  // namespace ckpt
