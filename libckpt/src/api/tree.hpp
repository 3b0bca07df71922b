#pragma once

// Walking a state tree, packing its long lists, and the sizes and hashes of its tensors.

#include "formats/native/hash.hpp"
#include "formats/native/limits.hpp"
#include "formats/native/tree_codec.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"
