#include "store/find_runs.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include "base/names.hpp"
#include "formats/fail.hpp"

namespace ckpt::internal {

std::vector<Path> find_runs(const Path& root,
                            const std::function<void(const Path&, const Error&)>& on_error) {
  FileSystem& fs = real_file_system();
  const auto root_status = fs.status(root);
  if (!root_status || root_status->type != FileType::directory)
    fail(ErrorCode::not_found, "{} is not a directory", root.native());
  std::vector<Path> runs;
  for (std::vector<Path> pending{root}; !pending.empty();) {
    const Path directory = std::move(pending.back());
    pending.pop_back();
    try {
      const std::vector<std::string> names = fs.list(directory);
      const bool is_run = std::ranges::find(names, policy_name) != names.end();
      if (is_run) runs.push_back(directory);
      for (const std::string& name : names) {
        if ((is_run && step_in_name(name)) || name == "lost+found") continue;
        const auto status = fs.status(directory / name);
        if (status && status->type == FileType::directory && !status->is_symlink)
          pending.push_back(directory / name);
      }
    } catch (const Error& error) {
      if (error.code() != ErrorCode::not_found) on_error(directory, error);
    }
  }
  std::ranges::sort(runs);
  return runs;
}

}  // namespace ckpt::internal
