#pragma once

#include <string>
#include <vector>

#include "mirror/mirror.hpp"

// Updates mirror.json with what a scan of the mirror has shown.
namespace ckpt::internal {

void note_owner(MirrorRecord& record, const MirrorScan& scan);

// Both record which checkpoints are in the mirror. note_arrivals() records only those that the directory
// already knows, so that a late upload by a replaced trainer does not join the live line. note_all_arrivals()
// is for a merge, and records all of the run's checkpoints.
void note_arrivals(MirrorRecord& record, const Catalog& local, const MirrorScan& scan);
void note_all_arrivals(MirrorRecord& record, const Catalog& local, const MirrorScan& scan);

// Returns the ids of the directory's checkpoints that have yet to reach its mirror, oldest first.
std::vector<std::string> not_arrived(const Catalog& local);

}  // namespace ckpt::internal
