#pragma once

#include "formats/native/manifest.hpp"
#include "formats/native/sealed_json.hpp"

namespace ckpt::internal {

Json identity_to_json(const Identity& identity);
Identity identity_from_json(const Json& json);

// Leaves room to count on without overflow.
std::int64_t sequence_from_json(const Json& json);

// The fields of the manifest that people and scripts care for.
Json metadata_to_json(const Metadata& metadata);

}  // namespace ckpt::internal
