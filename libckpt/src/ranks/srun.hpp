#pragma once

#include <map>
#include <string>

#include "base/context.hpp"

namespace ckpt::internal {

using Environment = std::map<std::string, std::string>;

// The tasks of one srun step are the ranks of a job if they open the same directory. They may also be
// separate runs, or only one of them may save, so each task leaves a file there and looks for the others'.
//
// For a rank, this returns those of torchrun's variables that `environment` lacks. It returns none for a task
// that turns out to be alone. It returns none without waiting if RANK is set or srun did not start this
// process. It throws if only some of the tasks open the directory.
Environment join_srun_tasks(const Context& context, const Environment& environment, double timeout_seconds);

// Does the same with this process's environment, and adds the result to it.
Environment join_srun_tasks(const Context& context, double timeout_seconds);

}  // namespace ckpt::internal
