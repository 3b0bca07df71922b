#pragma once

#include <filesystem>
#include <string>

// Returns the bytes of a file, or of all text files under a folder in the order of their paths.
std::string read_corpus(const std::filesystem::path& path);
