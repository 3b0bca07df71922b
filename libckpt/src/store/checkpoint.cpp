#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string_view>
#include <vector>

#include "base/parallel.hpp"
#include "formats/fail.hpp"
#include "formats/foreign/foreign_file.hpp"
#include "formats/native/index.hpp"
#include "formats/tree/numbers.hpp"
#include "pipeline/tensor_reader.hpp"
#include "store/contents.hpp"

namespace ckpt {

using namespace internal;

namespace {

// Statistics of one part of a tensor. `min`, `max` and `sum` cover only its finite numbers.
struct PartialStats {
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  long double sum = 0;
  std::uint64_t finite = 0;
  std::uint64_t nans = 0;
  std::uint64_t infinities = 0;

  void add(const PartialStats& other) {
    min = std::min(min, other.min);
    max = std::max(max, other.max);
    sum += other.sum;
    finite += other.finite;
    nans += other.nans;
    infinities += other.infinities;
  }
};

PartialStats partial_stats_of(DType dtype, ByteSpan bytes) {
  PartialStats partial;
  const std::size_t width = number_width(dtype);
  for (std::size_t offset = 0; offset < bytes.size(); offset += width) {
    const double number = read_number(dtype, bytes.data() + offset);
    if (std::isfinite(number)) {
      partial.add({number, number, number, 1});
    } else if (std::isnan(number)) {
      ++partial.nans;
    } else {
      ++partial.infinities;
    }
  }
  return partial;
}

}  // namespace

std::string_view name_of(Status status) {
  constexpr std::array<std::string_view, 4> names{"ok", "damaged", "incomplete", "unreadable"};
  return names.at(static_cast<std::size_t>(status));
}

const CheckpointInfo& Checkpoint::info() const { return open_->info; }
const Map& Checkpoint::state() const { return open_->state(); }
const Value& Checkpoint::config() const { return open_->config(); }

Value Checkpoint::load(const Value& saved) const {
  return load_tensors(saved, [this](const TensorReads& reads) { read_into(reads); });
}

void Checkpoint::read_into(const SavedTensor& saved, const TensorView& target) const {
  read_into({{saved, target}});
}

void Checkpoint::read_into(const TensorReads& reads) const {
  with_context(info().id, [&] { open_->read_into(reads); });
}

std::optional<TensorStats> Checkpoint::stats(const SavedTensor& saved) const {
  if (!is_numeric(saved.dtype)) return std::nullopt;
  // The chunks are summed in order, so that the mean does not depend on the number of threads.
  std::vector<PartialStats> partials;
  const auto add_partials = [&](ByteSpan bytes) {
    const std::size_t first = partials.size();
    partials.resize(first + chunk_count(bytes.size()));
    parallel_for(partials.size() - first, worker_count(), [&](std::size_t chunk, std::size_t /*worker*/) {
      const ByteSpan rest = bytes.subspan(chunk * chunk_bytes);
      partials[first + chunk] = partial_stats_of(saved.dtype, rest.first(std::min(rest.size(), chunk_bytes)));
    });
  };
  Bytes buffer;
  with_context(info().id,
               [&] { stream_tensor(saved, std::bind_front(&Contents::read, open_), buffer, add_partials); });
  PartialStats total;
  for (const PartialStats& partial : partials) total.add(partial);
  if (total.finite == 0) return TensorStats{.nans = total.nans, .infinities = total.infinities};
  return TensorStats{total.min, total.max, static_cast<double>(total.sum / total.finite), total.nans,
                     total.infinities};
}

}  // namespace ckpt
