#pragma once

#include <filesystem>
#include <string>

// A file's bytes, or those of all text files under a folder, in the order of their paths.
std::string read_corpus(const std::filesystem::path& path);
