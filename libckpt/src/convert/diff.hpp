#pragma once

#include <vector>

#include "ckpt/convert.hpp"

namespace ckpt::internal {

// Does the work of ckpt::diff(). With `skip_rng`, which is the default of `ckpt diff`, it leaves out the
// states of random generators unless `options.only` names one.
std::vector<Difference> diff_states(const Checkpoint& first, const Checkpoint& second,
                                    const DiffOptions& options, bool skip_rng);

}  // namespace ckpt::internal
