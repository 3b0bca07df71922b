#pragma once

#include <set>
#include <string>

#include "mirror/link.hpp"

namespace ckpt::internal {

// Takes one checkpoint off the local disk that keep_local does not keep there, after reading its copy back
// from the mirror. It tries none of those in `tried`, and adds the one that it tries. Returns false if there
// was none. Only the mirror's owner may call it, with a scan that is in step with the directory.
bool evict_one(const Link& link, MirrorScan& scan, std::set<std::string>& tried);

}  // namespace ckpt::internal
