#pragma once

#include <set>
#include <string>

#include "mirror/link.hpp"

namespace ckpt::internal {

// Takes one checkpoint off the local disk that keep_local does not keep there, after reading its copy back
// from the mirror. It skips the ids in `tried`, and adds the one that it tries. Returns false if there was
// nothing to try. Only the mirror's owner may call it, with a scan that has been reconciled with the
// directory.
bool evict_one(const Link& link, MirrorScan& scan, std::set<std::string>& tried);

}  // namespace ckpt::internal
