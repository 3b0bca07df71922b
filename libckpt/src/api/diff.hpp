#pragma once

// Lets the command leave random generators out of a comparison.

#include "convert/diff.hpp"
