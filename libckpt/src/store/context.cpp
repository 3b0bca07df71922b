#include "store/context.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "formats/fail.hpp"
#include "formats/native/manifest.hpp"
#include "formats/text/escape.hpp"
#include "formats/text/units.hpp"
#include "store/entry.hpp"
#include "store/names.hpp"

namespace ckpt::internal {
namespace {

Host find_host() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  std::array<char, 64> boot{};
  try {
    const auto file = real_file_system().open("/proc/sys/kernel/random/boot_id");
    read_all(*file, 0, std::as_writable_bytes(std::span(boot).first(boot.size() - 1)));
  } catch (const Error&) {
    return {name.data(), random_hex()};  // equal to no other process's, so nothing is taken as proven
  }
  return {name.data(), std::string(trim(boot.data()))};
}

bool looks_like_store(const Context& context) {
  const std::vector<std::string> names = context.fs->list(context.directory);
  return names.empty() || std::ranges::any_of(names, is_store_file) ||
         std::ranges::any_of(names,
                             [&](const std::string& name) { return load_entry(context, name).has_value(); });
}

}  // namespace

void Log::write(LogLevel level, std::string_view message) const noexcept {
  try {
    const std::scoped_lock guard(*mutex_);
    if (logger_) {
      logger_(level, message);
    } else if (level != LogLevel::info) {
      fmt::print(stderr, "ckpt: {}: {}\n", level == LogLevel::error ? "error" : "warning",
                 escape_for_terminal(message));
    }
  } catch (...) {
    // Ignored: a broken logger must not break a save.
  }
}

const Host& Host::current() {
  static const Host host = find_host();
  return host;
}

Timestamp system_time() {
  return std::chrono::floor<std::chrono::microseconds>(std::chrono::system_clock::now());
}

Path normalized(const Path& path) {
  if (path.empty()) fail(ErrorCode::invalid_argument, "the path is empty");
  // ".." stays: after a symlink, only the kernel knows where it leads.
  Path result;
  for (const Path& part : std::filesystem::absolute(path)) {
    if (!part.empty() && part != ".") result /= part;
  }
  return result;
}

Context locate(Context context) {
  const Path given = context.directory = normalized(context.directory);
  const auto status = context.fs->status(given);
  if (!status) fail(ErrorCode::not_found, "{} does not exist", given.native());
  const bool is_directory = status->type == FileType::directory;
  Path folder = is_directory ? given : given.parent_path();
  if (context.fs->status(folder / manifest_name) || context.fs->status(folder / origin_name)) {
    std::error_code ignored;
    if (const Path real = std::filesystem::canonical(folder, ignored); !real.empty()) folder = real;
    Context parent = context;
    parent.directory = folder.parent_path();
    parent.only = folder.filename();
    if (load_entry(parent, parent.only)) return parent;
  }
  if (!is_directory)
    fail(ErrorCode::not_found, "{} is neither a run's directory nor part of a checkpoint", given.native());
  if (!looks_like_store(context))
    fail(ErrorCode::not_found, "{} is not a run's directory: it holds no checkpoints", given.native());
  return context;
}

}  // namespace ckpt::internal
