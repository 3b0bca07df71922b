#include "convert/fork.hpp"

#include <algorithm>
#include <utility>

#include "base/names.hpp"
#include "base/parallel.hpp"
#include "ckpt/convert.hpp"
#include "events/events.hpp"
#include "foreign/scan.hpp"
#include "formats/fail.hpp"
#include "pipeline/checkpoint_files.hpp"
#include "store/locate.hpp"
#include "store/open_checkpoint.hpp"
#include "store/policy_file.hpp"
#include "store/writer.hpp"

namespace ckpt::internal {
namespace {

void refuse_history(const Catalog& catalog) {
  if (!catalog.has_history() && !catalog.state().is_mirrored) return;
  fail(ErrorCode::invalid_state, "{} is a run already; give a new directory",
       catalog.context().directory.native());
}

void check_target(const Context& target, const Path& source) {
  const auto status = target.fs->status(target.directory);
  if (status && status->type != FileType::directory)
    fail(ErrorCode::invalid_argument, "{} is a file; give a new directory", target.directory.native());
  if (is_same_file(*target.fs, target.directory, source))
    fail(ErrorCode::invalid_state, "{} is the run itself; give a new directory", target.directory.native());
  for (Path above = target.directory; above.has_relative_path(); above = above.parent_path()) {
    if (try_status(*target.fs, above / origin_name) && is_ours(*target.fs, above))
      fail(ErrorCode::invalid_argument, "{} is a checkpoint; give a directory outside of it", above.native());
  }
  if (!status) return;
  refuse_history(Catalog(target));
  if (!group_entries({target, ""}, target.directory).empty() || layout_of_entry(*target.fs, target.directory))
    fail(ErrorCode::invalid_state, "{} has another tool's checkpoints; give a new directory",
         target.directory.native());
}

// No file of a checkpoint is ever changed, so two runs can share it. A link fails across file systems, and
// for another user's file.
void link_or_copy(const OpenCheckpoint& source, const FileEntry& file, FileSystem& fs, const Path& folder) {
  const Path from = source.info.path / file.name;
  try {
    if (!source.files.is_remote(from)) return fs.link(from, folder / file.name);
  } catch (const SystemError&) {
    // Ignored: the copy reports a fault that is not just the link's.
  }
  source.files.expect_reads({{from, 0, file.size}});
  copy_file(source.files, from, fs, folder / file.name);
}

// The new folder is read in full before the commit, which checks the source and the copy at once.
void fill_folder(const OpenCheckpoint& source, const Context& target, Manifest& manifest) {
  const Path folder = target.directory / manifest.identity.id;
  manifest.index = source.manifest.index;
  manifest.tensor_bytes = source.manifest.tensor_bytes;
  manifest.lacks_values = source.manifest.lacks_values;
  for (const FileEntry& file : source.manifest.files) {
    if (file.name != origin_name) link_or_copy(source, manifest.files.emplace_back(file), *target.fs, folder);
  }
  with_context(source.info.id,
               [&] { TensorReader(open_files(*target.fs, folder, manifest), worker_count()).verify(); });
}

// The fork has no mirror, and the settings count as a trainer's, so the first trainer's own replace them.
Retention policy_for_fork(const Backend& source, const Context& target) {
  Retention policy;
  try {
    if (!has_policy_file(target)) policy = source.policy();
  } catch (const Error& error) {
    target.log.warn("the fork starts with no policy: {}", error.what());
  }
  policy.keep_local.reset();
  return policy;
}

// A failed fork would otherwise leave what looks like a new run. Anything but the files that a
// writer makes at its start means that the directory is not just ours, or has a checkpoint after all.
void remove_empty_run(const Context& target) noexcept {
  try {
    const std::vector<std::string> names = target.fs->list(target.directory);
    const auto is_own = [](const std::string& it) { return is_store_file(it) || it == writer_name; };
    if (!std::ranges::all_of(names, is_own)) return;
    for (const std::string& name : names) target.fs->remove_file(target.directory / name);
    target.fs->remove_directory(target.directory);
  } catch (...) {
    // Ignored: the fork's own error is the one to report, and a second try can use the directory.
  }
}

CheckpointInfo fork_native(const Backend& backend, const OpenCheckpoint& source, const Context& target,
                           const std::string& origin) {
  Metadata metadata = source.manifest.metadata;
  metadata.timestamp = target.now();
  metadata.reason = "forked from " + origin;
  metadata.alarm = false;
  if (metadata.kind == Kind::emergency) metadata.kind = Kind::minor;
  const Windows windows = backend.windows(source.info.id);

  StoreWriter writer(target, policy_for_fork(backend, target), WriterKind::single_save);
  refuse_history(writer.catalog());
  writer.note_stop(true);
  Manifest manifest = writer.begin(metadata);
  manifest.windows = windows;
  try {
    fill_folder(source, target, manifest);
  } catch (...) {
    writer.give_up(manifest);
    throw;
  }
  writer.commit(manifest);
  if (!is_finite_and_trusted(metadata)) {
    target.log.warn("{} is {}, so a resume from it needs accept_unhealthy", source.info.id,
                    metadata.finite ? "suspect" : "not finite");
  } else if (!is_resume_point(metadata)) {
    target.log.warn("{} was saved for an evaluation, so the fork will not repeat the run bit for bit",
                    source.info.id);
  }
  const Item* added = writer.catalog().named(manifest.identity.id);
  if (!added)
    fail(ErrorCode::io, "the fork was saved in {}, but that directory does not list it",
         target.directory.native());
  return writer.catalog().info(*added);
}

}  // namespace

CheckpointInfo fork_run(const Backend& source, std::string_view ref, const Context& target) {
  check_target(target, source.context.directory);
  const Checkpoint checkpoint = source.open(ref);
  const Path path = source.context.directory / checkpoint.info().id;
  const std::string origin = is_url(path) ? url_text(path) : path.native();
  const auto* native = dynamic_cast<const OpenCheckpoint*>(&Contents::of(checkpoint));
  const auto log = [&](LogLevel level, std::string_view message) { target.log.write(level, message); };
  const bool is_new = !target.fs->status(target.directory);
  try {
    CheckpointInfo added = native ? fork_native(source, *native, target, origin)
                                  : import_checkpoint(checkpoint, target.directory, {.log = log});
    note_event(target, "forked", added.id, "from " + origin);
    return added;
  } catch (const Error& error) {
    if (is_new && error.code() != ErrorCode::busy) remove_empty_run(target);
    throw;
  }
}

}  // namespace ckpt::internal
