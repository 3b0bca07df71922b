#pragma once

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>

#include "ckpt/ckpt.hpp"

namespace fs = std::filesystem;
using Catch::Matchers::ContainsSubstring;
using Steps = std::vector<std::int64_t>;

class TempDir {
 public:
  TempDir() {
    std::string name = fs::temp_directory_path() / "ckpt-test-XXXXXX";
    path = mkdtemp(name.data());
  }
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
  fs::path operator/(const fs::path& name) const { return path / name; }

  fs::path path;
};

inline std::string read_text(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

inline void write_text(const fs::path& path, const std::string& text) {
  fs::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << text;
}

inline void flip_bit(const fs::path& path, std::size_t offset, int bit = 0) {
  std::fstream file(path, std::ios::binary | std::ios::in | std::ios::out);
  file.seekg(static_cast<std::streamoff>(offset));
  const int byte = file.get();
  file.seekp(static_cast<std::streamoff>(offset));
  file.put(static_cast<char>(byte ^ 1 << bit));
}

inline void damage_data(const fs::path& folder) { flip_bit(folder / "rank-00000.data", 20); }
inline void copy_tree(const fs::path& from, const fs::path& to) {
  fs::create_directories(to);
  fs::copy(from, to, fs::copy_options::recursive);
}

// Every file's content, to show that nothing was changed.
inline std::map<fs::path, std::string> contents_of(const fs::path& root) {
  std::map<fs::path, std::string> contents;
  for (const auto& entry : fs::recursive_directory_iterator(root)) {
    contents[entry.path()] = entry.is_regular_file() ? read_text(entry.path()) : "";
  }
  return contents;
}

// The message of the Error that `action` must throw.
template <typename Action>
std::string error_from(ckpt::ErrorCode code, const Action& action) {
  try {
    action();
  } catch (const ckpt::Error& error) {
    INFO(error.what());
    CHECK(error.code() == code);
    return error.what();
  }
  FAIL("nothing was thrown");
  return {};
}

inline Steps steps_of(const std::vector<ckpt::CheckpointInfo>& infos) {
  Steps steps;
  for (const auto& info : infos) steps.push_back(info.step);
  return steps;
}

inline Steps live_steps(const fs::path& directory) { return steps_of(ckpt::Store(directory).list()); }

inline Steps emergency_steps(const fs::path& directory) {
  auto infos = ckpt::Store(directory).list();
  std::erase_if(infos,
                [](const auto& it) { return !it.metadata || it.metadata->kind != ckpt::Kind::emergency; });
  return steps_of(infos);
}

class Warnings {
 public:
  ckpt::Logger logger() {
    return [this](ckpt::LogLevel level, std::string_view message) {
      const std::scoped_lock guard(mutex_);
      if (level != ckpt::LogLevel::info) text_.append(message).append("\n");
    };
  }

  std::string text() {
    const std::scoped_lock guard(mutex_);
    return text_;
  }

 private:
  std::mutex mutex_;
  std::string text_;
};
