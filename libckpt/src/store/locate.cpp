#include "store/locate.hpp"

#include <algorithm>
#include <string>
#include <vector>

#include "base/names.hpp"
#include "formats/fail.hpp"
#include "formats/native/manifest.hpp"
#include "store/entry.hpp"

namespace ckpt::internal {
namespace {

bool looks_like_store(const Context& context) {
  const std::vector<std::string> names = context.fs->list(context.directory);
  return names.empty() || std::ranges::any_of(names, is_store_file) ||
         std::ranges::any_of(names,
                             [&](const std::string& name) { return load_entry(context, name).has_value(); });
}

}  // namespace

// It checks the start of our JSON files, because another tool may use the same file names.
bool is_ours(FileSystem& fs, const Path& folder) {
  for (const std::string_view name : {state_name, writer_name, origin_name, manifest_name}) {
    const auto status = fs.status(folder / name);
    if (!status || status->type != FileType::regular) continue;
    try {
      const Source file = open_source(fs, folder / name);
      if (file->text(0, std::min<std::uint64_t>(file->size(), 64)).find("\"libckpt ") != std::string::npos)
        return true;
    } catch (const Error&) {
      return true;  // The native backend then reports the file as unreadable.
    }
  }
  return false;
}

Context locate(Context context) {
  const Path given = context.directory = normalized(context.directory);
  const auto status = context.fs->status(given);
  if (!status) fail(ErrorCode::not_found, "{} does not exist", given.native());
  const bool is_directory = status->type == FileType::directory;

  Path folder = is_directory ? given : given.parent_path();
  if (context.fs->status(folder / manifest_name) || context.fs->status(folder / origin_name)) {
    if (const Path real = context.fs->resolve(folder); !real.empty()) folder = real;
    Context parent = context;
    parent.directory = folder.parent_path();
    parent.only = folder.filename();
    if (load_entry(parent, parent.only)) return parent;
  }
  if (!is_directory)
    fail(ErrorCode::not_found, "{} is neither a run's directory nor part of a checkpoint", given.native());
  if (!looks_like_store(context))
    fail(ErrorCode::not_found,
         "{} is not a run's directory: it holds no checkpoints that are recognized; --pattern can name "
         "another tool's",
         given.native());
  return context;
}

}  // namespace ckpt::internal
