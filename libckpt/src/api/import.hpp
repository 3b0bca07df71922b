#pragma once

// An import that also tells what it has pinned and deleted, for the command's JSON.

#include "convert/import.hpp"
