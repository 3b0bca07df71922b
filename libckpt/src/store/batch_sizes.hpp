#pragma once

#include <functional>

#include "base/context.hpp"

namespace ckpt::internal {

// batch_size.json: what one start of a trainer has learned about memory, for the next. 0 is unknown.
struct BatchSizes {
  std::string trainer{};  // what it had asked for; with other options, the next two are void
  std::int64_t in_use = 0;
  std::int64_t too_large = 0;

  std::string tuning{};  // the same for the next three
  std::int64_t tuned = 0;
  std::int64_t on_trial = 0;  // if the next start finds it set, that trial ended the last one
  std::int64_t fits = 0;

  void note_out_of_memory(std::int64_t size) {
    if (size > 0 && (too_large == 0 || size < too_large)) too_large = size;
  }

  bool operator==(const BatchSizes&) const = default;
};

std::string encode_batch_sizes(const BatchSizes& sizes);
BatchSizes parse_batch_sizes(std::string_view text);

// These only warn of a file that can't be read or written: no checkpoint depends on it.
BatchSizes read_batch_sizes(const Context& context);
void update_batch_sizes(const Context& context, const std::function<void(BatchSizes&)>& change);

}  // namespace ckpt::internal
