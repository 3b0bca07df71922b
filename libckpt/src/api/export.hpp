#pragma once

// How the command and the Python extension read the arguments of an export.

#include "convert/export.hpp"
