#include "corpus.hpp"

#include <fstream>
#include <set>
#include <sstream>
#include <stdexcept>

namespace fs = std::filesystem;

namespace {

std::string read_whole(const fs::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("can't read " + path.string());
  std::ostringstream text;
  text << file.rdbuf();
  return std::move(text).str();
}

}  // namespace

std::string read_corpus(const fs::path& path) {
  if (!fs::exists(path)) throw std::runtime_error(path.string() + " does not exist");
  if (!fs::is_directory(path)) return read_whole(path);
  std::set<fs::path> files;
  for (fs::recursive_directory_iterator entry(path), end; entry != end; ++entry) {
    // Hidden entries and run directories are skipped. A run's files would make the text change during
    // training.
    if (entry->path().filename().string().starts_with('.') ||
        (entry->is_directory() && fs::exists(entry->path() / "ckpt.toml"))) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      files.insert(entry->path());
    }
  }
  std::string corpus;
  for (const fs::path& file : files) {
    const std::string text = read_whole(file);
    if (text.find('\0') == std::string::npos) corpus += text;
  }
  return corpus;
}
