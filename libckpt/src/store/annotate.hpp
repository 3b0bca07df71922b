#pragma once

#include <string>

#include "store/catalog.hpp"

// Pins and metrics, which can be added to a checkpoint after its commit.
namespace ckpt::internal {

CheckpointInfo set_pinned(Catalog& catalog, const std::string& name, bool pinned);
CheckpointInfo record_metrics(Catalog& catalog, const std::string& name, const Metrics& metrics);

std::string describe_metrics(const Metrics& metrics);  // As in "loss=0.5 accuracy=0.9".

}  // namespace ckpt::internal
