#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "base/context.hpp"

namespace ckpt::internal {

// The contents of batch_size.json, in which one start of a trainer tells the next what it has learned about
// memory. A size of 0 means unknown.
struct BatchSizes {
  // `in_use` and `too_large` apply only to a trainer with the options that this text describes.
  std::string trainer{};
  std::int64_t in_use = 0;
  std::int64_t too_large = 0;

  // `tuned`, `on_trial` and `fits` apply only to a search with the options that this text describes.
  std::string tuning{};
  std::int64_t tuned = 0;
  // If a start finds this set, the previous start died while it tried this size.
  std::int64_t on_trial = 0;
  std::int64_t fits = 0;

  // The smallest size that ran out of memory in a pass that was then repeated. The guard never goes back up
  // to it. It applies to `trainer` too.
  std::int64_t ceiling = 0;

  void note_out_of_memory(std::int64_t size) {
    if (size > 0 && (too_large == 0 || size < too_large)) too_large = size;
  }

  bool operator==(const BatchSizes&) const = default;
};

std::string encode_batch_sizes(const BatchSizes& sizes);
BatchSizes parse_batch_sizes(std::string_view text);

// These two only warn if the file can't be read or written, because no checkpoint depends on it.
BatchSizes read_batch_sizes(const Context& context);
void update_batch_sizes(const Context& context, const std::function<void(BatchSizes&)>& change);

}  // namespace ckpt::internal
