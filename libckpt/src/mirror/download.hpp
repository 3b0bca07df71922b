#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "mirror/mirror.hpp"

namespace ckpt::internal {

enum class Download : std::uint8_t {
  // The files are neither checked nor synced. A resume can do without both, because it checks every byte that
  // it reads, and fetches a damaged file again.
  quick,
  checked,  // The files are checked and durable before they take their places.
};

// Gives the local folder of `item`, which is in the mirror's scan, every file that it lacks or that is
// damaged. The manifest comes last. Returns the names of those files. Throws ErrorCode::damaged if the
// mirror's copy is damaged too, and ErrorCode::invalid_state if the folder holds another checkpoint.
std::vector<std::string> download(const Context& local, const Mirror& mirror, const MirrorScan& scan,
                                  const Item& item, Download how);

}  // namespace ckpt::internal
