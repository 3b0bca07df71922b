#pragma once

#include <string>
#include <vector>

#include "mirror/mirror.hpp"

// Keeps mirror.json in step with what a scan has shown.
namespace ckpt::internal {

void note_owner(MirrorRecord& record, const MirrorScan& scan);

// The first goes only over the checkpoints that the directory already knows, so that one which a replaced
// trainer delivers late does not join the line. The second is for a merge, and takes all of the run's.
void note_arrivals(MirrorRecord& record, const Catalog& local, const MirrorScan& scan);
void note_all_arrivals(MirrorRecord& record, const Catalog& local, const MirrorScan& scan);

// Returns the ids of the directory's checkpoints that have yet to reach its mirror, oldest first.
std::vector<std::string> not_arrived(const Catalog& local);

}  // namespace ckpt::internal
