#include "ranks/launcher.hpp"

#include <algorithm>
#include <cstdlib>

#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "formats/text/units.hpp"
#include "ranks/srun.hpp"

namespace ckpt::internal {
namespace {

std::optional<std::int64_t> count_in_environment(const char* name) {
  const char* text = std::getenv(name);
  if (!text || !*text) return std::nullopt;
  return with_context(name, [&] { return parse_count(text); });
}

}  // namespace

Partition partition_for(const Context& context, const Options& options) {
  if (!options.distributed) return {};
  if (!options.ranks) join_srun_tasks(context, options.rank_timeout_seconds);
  const auto size = options.ranks ? options.ranks->world_size() : count_in_environment("WORLD_SIZE");
  if (size.value_or(1) == 1) return {};
  const auto rank = options.ranks ? options.ranks->rank() : count_in_environment("RANK");
  if (!rank) return {};
  if (*rank < 0 || *rank >= *size || static_cast<std::uint64_t>(*size) > limits::files)
    fail(ErrorCode::invalid_argument, "this process can't be rank {} of {}; check RANK and WORLD_SIZE", *rank,
         *size);
  return {static_cast<int>(*rank), static_cast<int>(*size)};
}

}  // namespace ckpt::internal
