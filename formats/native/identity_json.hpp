#pragma once

#include "formats/native/manifest.hpp"
#include "formats/native/sealed_json.hpp"

namespace ckpt::internal {

Json identity_to_json(const Identity& identity);
Identity identity_from_json(const Json& json);

// Refuses a sequence number above 2^53, so that the store can keep counting without overflow.
std::int64_t sequence_from_json(const Json& json);

// Returns the fields of the manifest that are of interest to people and scripts.
Json metadata_to_json(const Metadata& metadata);

}  // namespace ckpt::internal
