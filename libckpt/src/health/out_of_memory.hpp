#pragma once

#include <string_view>

namespace ckpt::internal {

// Returns whether an error's message says that memory ran out. Drivers, NVIDIA's and AMD's libraries, Triton
// and TorchScript have no error type for that, so only their words tell.
bool says_out_of_memory(std::string_view message);

// Returns the line of such a message that says so, or else its first. TorchScript begins with a traceback.
std::string_view out_of_memory_line(std::string_view message);

// A Runtime derives from this if it turns its out-of-memory errors into ours itself. The words of its other
// errors are then not searched, because they may quote source code and earlier errors.
struct TranslatesOutOfMemory {};

}  // namespace ckpt::internal
