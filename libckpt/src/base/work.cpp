#include "base/work.hpp"

namespace ckpt::internal {

WorkCounts& work_counts() {
  static WorkCounts counts;
  return counts;
}

}  // namespace ckpt::internal
