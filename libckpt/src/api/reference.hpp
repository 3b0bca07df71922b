#pragma once

// Lets the command tell a REF from a path by the core's own rule.

#include "base/names.hpp"
#include "store/reference.hpp"
