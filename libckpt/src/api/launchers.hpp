#pragma once

// The Python package needs its rank among srun's tasks before it makes the core's Manager.

#include "ranks/srun.hpp"
