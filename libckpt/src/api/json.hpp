#pragma once

// The JSON type, and the encodings that the command prints in the same form as the stored files.

#include "formats/native/identity_json.hpp"
#include "formats/native/sealed_json.hpp"
