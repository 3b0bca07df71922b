#pragma once

#include <filesystem>
#include <string_view>

#include "ckpt/dtype.hpp"

// Reads an export's arguments in the same way for the command and for Python.
namespace ckpt::internal {

// Returns whether `path` has the extension of a file format that can be exported.
bool names_export_file(const std::filesystem::path& path);

// Accepts PyTorch's names, with or without "torch.", and short ones such as bf16.
DType parse_dtype(std::string_view text);

}  // namespace ckpt::internal
