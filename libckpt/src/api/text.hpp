#pragma once

// Errors, numbers, times and escaping, so that the command and the Python extension word things as the core
// does.

#include "formats/fail.hpp"
#include "formats/text/escape.hpp"
#include "formats/text/time.hpp"
#include "formats/text/units.hpp"
