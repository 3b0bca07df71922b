#pragma once

// Walking a state tree, and the sizes and hashes of its tensors.

#include "formats/native/hash.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"
