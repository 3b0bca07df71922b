#include "api/find_runs.hpp"

#include <algorithm>
#include <set>
#include <string>
#include <utility>

#include "base/names.hpp"
#include "foreign/scan.hpp"
#include "formats/fail.hpp"
#include "store/locate.hpp"

namespace ckpt::internal {
namespace {

// Adds `directory` to `runs` if it is one, and returns the folders in it that may hold more.
std::vector<Path> visit_directory(const Path& directory, Runs wanted, std::set<Path>& runs) {
  FileSystem& fs = real_file_system();
  std::vector<std::string> names = fs.list(directory);
  const auto has = [&](std::string_view name) { return std::ranges::count(names, name) > 0; };
  const bool has_policy = has(policy_name);
  if (has_policy && directory.filename().native().starts_with(home_prefix)) {
    if (const Path run = directory.parent_path() / directory.filename().native().substr(home_prefix.size());
        fs.status(run))
      runs.insert(run);
    return {};
  }
  const bool is_native = (has(state_name) || has(writer_name)) && is_ours(fs, directory);
  bool is_run = has_policy || (wanted == Runs::all && is_native);
  std::set<std::string> checkpoints;
  if (!is_native && (has_policy || wanted == Runs::all)) {
    for (const auto& [item, name] : group_entries({{directory}, ""}, directory)) {
      is_run |= !name.has_bare_number;
      if (item.folder_layout && layout_of_entry(fs, directory / item.names.back()))
        checkpoints.insert(item.names.back());
    }
  }
  if (is_run) runs.insert(directory);
  std::vector<Path> folders;
  for (const std::string& name : names) {
    const bool is_own = step_in_name(name) || is_store_file(name) || name == rollbacks_folder_name;
    if ((is_run && is_own) || checkpoints.contains(name) || name == "lost+found") continue;
    if (is_native &&
        (name == parts_folder_name || name == downloads_folder_name || name == trainer_folder_name))
      continue;
    const auto status = fs.status(directory / name);
    if (status && status->type == FileType::directory && !status->is_symlink)
      folders.push_back(directory / name);
  }
  return folders;
}

}  // namespace

std::vector<Path> find_runs(const Path& root, Runs wanted, const OnError& on_error) {
  const auto root_status = real_file_system().status(root);
  if (!root_status || root_status->type != FileType::directory)
    fail(ErrorCode::not_found, "{} is not a directory", root.native());
  std::set<Path> runs;
  // The policy of Accelerate's folder lies beside it.
  const Context home = ForeignRun{{normalized(root)}, ""}.home();
  if (home.directory != normalized(root) && home.fs->status(home.directory / policy_name)) return {root};
  for (std::vector<Path> pending{root}; !pending.empty();) {
    const Path directory = std::move(pending.back());
    pending.pop_back();
    try {
      for (Path& folder : visit_directory(directory, wanted, runs)) pending.push_back(std::move(folder));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::not_found) on_error(directory, error);
    }
  }
  return {runs.begin(), runs.end()};
}

}  // namespace ckpt::internal
