#pragma once

// The retention settings by name, from which flags and keyword arguments are made.

#include "retention/settings.hpp"
