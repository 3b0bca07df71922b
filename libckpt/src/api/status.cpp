#include "api/status.hpp"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "api/access.hpp"
#include "api/find_runs.hpp"
#include "base/names.hpp"
#include "base/parallel.hpp"
#include "foreign/pattern.hpp"
#include "foreign/series.hpp"
#include "formats/fail.hpp"
#include "store/backend.hpp"
#include "store/locate.hpp"

namespace ckpt::internal {
namespace {

std::vector<Path> runs_under(const std::vector<Path>& roots, std::vector<std::string>& errors) {
  const auto note = [&](const Path& /*path*/, const Error& error) { errors.emplace_back(error.what()); };
  std::vector<Path> runs;
  std::set<Path> known;
  for (const Path& given : roots) {
    try {
      const Path root = path_or_url_to_read(given, Log());
      for (const Path& run : is_url(root) ? std::vector{root} : find_runs(root, Runs::all, note)) {
        if (known.insert(is_url(run) ? run : real_file_system().resolve(run)).second) runs.push_back(run);
      }
    } catch (const Error& error) {
      note(given, error);
    }
  }
  return runs;
}

}  // namespace

Overview overview_of(const std::vector<Path>& roots, std::chrono::seconds stall_timeout) {
  check_stall_timeout(stall_timeout);
  Overview overview;
  const std::vector<Path> runs = runs_under(roots, overview.errors);
  std::vector<std::optional<Survey>> surveys(runs.size());
  std::vector<std::string> errors(runs.size());
  parallel_for(runs.size(), worker_count(), [&](std::size_t job, std::size_t /*worker*/) {
    try {
      // Warnings are dropped here, because the summary lists the same things as the run's problems.
      const Store store(runs[job], [](LogLevel, std::string_view) {});
      surveys[job] = Access::backend_of(store).finished_survey(stall_timeout);
    } catch (const Error& error) {
      if (is_url(runs[job]) || try_status(real_file_system(), runs[job]))
        errors[job] =
            fmt::format("{}: {}", is_url(runs[job]) ? url_text(runs[job]) : runs[job].native(), error.what());
    }
  });
  // A mirror has no heartbeat, so its own row could only repeat or contradict that of its run.
  std::set<Path> mirrors;
  for (const std::optional<Survey>& it : surveys) {
    if (it && it->summary.mirror.starts_with('/'))
      mirrors.insert(real_file_system().resolve(it->summary.mirror));
  }
  // Runs may lie on several file systems, so the size helps the inode to tell files apart.
  std::set<std::pair<std::uint64_t, std::uint64_t>> counted;
  for (std::size_t position = 0; position < runs.size(); ++position) {
    if (!errors[position].empty()) overview.errors.push_back(std::move(errors[position]));
    if (!surveys[position] ||
        (!mirrors.empty() && mirrors.contains(real_file_system().resolve(runs[position]))))
      continue;
    overview.bytes += surveys[position]->summary.bytes;
    for (const SharedFile& file : surveys[position]->shared)
      overview.bytes -= counted.emplace(file.inode, file.size).second ? 0 : file.size;
    RunSummary& run = overview.runs.emplace_back(std::move(surveys[position]->summary));
    if (!is_url(runs[position])) run.path = runs[position];  // A relative root gives short paths.
  }
  return overview;
}

std::string why_nothing_is_listed(const Store& store) {
  const Path& directory = store.directory();
  const Backend& backend = Access::backend_of(store);
  if (!backend.keeps_events()) {
    const std::vector<CheckpointInfo> all = store.list(true);
    if (all.empty() || all.back().problem.empty()) return "";
    return fmt::format(
        "no checkpoint in {} is whole; {} is {}: {}. If another tool has written them, name them with "
        "--pattern",
        directory.native(), all.back().id, name_of(all.back().status), all.back().problem);
  }
  if (is_url(directory) || is_ours(real_file_system(), directory)) return "";
  std::vector<std::string> names = real_file_system().list(directory);
  std::erase_if(names, [](const std::string& it) {
    return it.starts_with('.') || it == policy_name || it == events_name;
  });
  if (names.empty()) return "";
  std::ranges::sort(names);
  std::string example = "ckpt_{step}.pth";
  for (const std::string& name : names) {
    if (const auto named = recognize_name(name, EntryType::folder))
      example = pattern_for(named->series).value_or(example);
  }
  return fmt::format(
      "nothing in {} is recognized as a checkpoint; if there are some, name them with --pattern, such as {}",
      directory.native(), "'" + example + "'");
}

}  // namespace ckpt::internal
