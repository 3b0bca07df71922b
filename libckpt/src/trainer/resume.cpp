#include "trainer/resume.hpp"

#include "base/parallel.hpp"
#include "foreign/scan.hpp"
#include "formats/fail.hpp"
#include "mirror/backend.hpp"
#include "ranks/joint_read.hpp"
#include "ranks/leader_log.hpp"
#include "store/locate.hpp"
#include "store/repair.hpp"
#include "store/rewind.hpp"

namespace ckpt::internal {

Value read_stored_config(const Context& context, const Team& team, Saver& saver) {
  Value config;
  const auto read_config = [&](Catalog& catalog) {
    // Nothing is logged, because resume() will say what it passes over. NaN in the weights does not spoil a
    // config.
    const SearchOptions search{.accept_unhealthy = true, .log = Log([](LogLevel, std::string_view) {})};
    use_newest_good(catalog, search,
                    [&](OpenCheckpoint& checkpoint) { config = checkpoint.reader.index().config; });
  };
  if (const auto both = saver.mirroring() ? saver.mirroring()->look_at_both() : nullptr) {
    read_config(both->catalog);
  } else if (team.is_leader()) {
    saver.publisher().with_writer([&](StoreWriter& writer) { read_config(writer.catalog()); });
  } else if (context.fs->status(context.directory)) {
    Catalog catalog(context);
    read_config(catalog);
  }
  return config;
}

void Resumer::restore_from(TensorReader& reader, const Metadata& metadata, Selection selection) {
  selection.rank = team_.rank();
  selection.is_added_rank = team_.rank() >= (metadata.first_rank_only ? 1 : metadata.at.world_size);
  if (!team_.is_alone()) reader.expect_other_readers();
  restore(tracked_, reader, selection, context_.log, has_changed_state_);
}

void Resumer::restore_weights(const ResumeOptions& wanted) {
  Context source = context_;
  std::shared_ptr<MirrorScan> remote;
  with_context("init_from", [&] {
    source.directory = path_or_url_to_read(wanted.init_from, context_.log);
    if (!is_url(source.directory)) source = locate(source);
    if (!is_mirror(source)) return;
    source = locate_mirror(source);
    const Mirror mirror(context_, parse_address(source.directory));
    mirror.remote().tick = busy_tick(team_);
    remote = mirror.scan();
    source.fs = remote->view().get();
  });
  std::optional<Catalog> catalog;
  const SearchOptions search{worker_count(options_.threads), wanted.accept_unhealthy, false, context_.log};
  const auto use = [&](TensorReader& reader, const Metadata& metadata) {
    restore_from(reader, metadata, {wanted.only, wanted.skip, wanted.allow_missing, /*weights_only=*/true});
  };
  const auto id = use_newest_together(
      team_, [&]() -> Catalog& { return catalog.emplace(catalog_for_reading(source)); }, source, search, use);
  if (!id) fail(ErrorCode::not_found, "init_from: {} has no checkpoint", source.directory.native());
  const std::string path = source.directory / *id;
  context_.log.info("starting from the weights of {}", path);
  LeaderLog(context_, team_).event("initialized", path);
}

void Resumer::rewind_if_due(StoreWriter& writer, Catalog& seen) const {
  try {
    if (why_ == Why::rewind) check_due_rewind(seen);
    if (make_due_rewind(seen)) writer.reopen();
  } catch (const Error& error) {
    writer.reopen();  // A write that reports failure may still have happened.
    if (why_ == Why::rewind) throw;
    // If the resumed weights have diverged, the first step runs into the same error.
    context_.log.info("{}", error.what());
  }
}

// A checkpoint that is only in the mirror is downloaded whole if the job `needs_all` of it on one disk.
std::optional<std::string> Resumer::lead(StoreWriter& writer, SearchOptions search, bool needs_all,
                                         const UseCheckpoint& use) {
  Mirroring* const mirroring = saver_.mirroring();
  std::unique_ptr<MirrorResume> mirrored;
  const auto catalog = [&]() -> Catalog& {
    writer.catalog().rescan();
    if (mirroring) mirrored = mirroring->connect(writer);
    Catalog& seen = mirrored ? mirrored->catalog() : writer.catalog();
    if (options_.rewind) rewind_if_due(writer, seen);
    return seen;
  };
  search.fetch = [&](const std::string& id) {
    if (mirrored && needs_all && !mirroring->has_separate_disks()) mirrored->fetch(id);
  };
  search.mend = [&](const std::string& id, const std::string& problem) {
    return mirrored && mirrored->mend(id, problem);
  };
  auto chosen = use_newest_together(team_, catalog, context_, search, use);
  if (mirrored) writer.reopen();
  const Catalog& seen = mirrored ? mirrored->catalog() : writer.catalog();
  if (chosen) writer.continue_from(seen, *seen.named(*chosen));
  return chosen;
}

std::optional<Metadata> Resumer::restore_newest(const ResumeOptions& wanted) {
  // With `init_from`, `only` and `skip` choose among its weights, and a restart restores everything.
  Selection selection = wanted.init_from.empty() ? Selection{wanted.only, wanted.skip} : Selection{};
  selection.allow_missing = wanted.allow_missing;
  selection.keep_new_options = wanted.keep_new_options;
  const SearchOptions search{worker_count(options_.threads), wanted.accept_unhealthy, true, context_.log};
  std::optional<Metadata> found;
  Value config;
  const auto use = [&](TensorReader& reader, const Metadata& metadata) {
    restore_from(reader, metadata, selection);
    found = metadata;
    config = reader.index().config;
  };
  const auto as_leader = [&](StoreWriter& writer) {
    return lead(writer, search, selection.only.empty() && selection.skip.empty(), use);
  };
  ReadElsewhere read_elsewhere;
  if (const Mirroring* mirroring = saver_.mirroring()) {
    read_elsewhere = [&, mirroring](const std::string& id, const UseCheckpoint& own_use) {
      read_from_mirror(mirroring->link(), id, search.workers, own_use);
    };
  }
  const auto id = team_.is_leader() ? saver_.publisher().with_writer(as_leader)
                                    : use_newest_together(team_, {}, context_, search, use, read_elsewhere);
  if (!id || !found) return std::nullopt;
  if (options_.config.is_none()) options_.config = config;
  if (team_.is_leader()) report(*id, *found, config);
  return found;
}

void Resumer::report(const std::string& id, const Metadata& metadata, const Value& config) const {
  if (!config.is_none()) {
    for (const std::string& line : config_differences(config, options_.config)) context_.log.warn("{}", line);
  }
  if (const std::string change = world_size_change(tracked_, metadata, team_.size()); !change.empty())
    context_.log.warn("{}", change);
  context_.log.info("resumed from {}", id);
  note_event(context_, "resumed", id, why_ == Why::start ? "" : within_trainer);
}

std::optional<Metadata> Resumer::run(const ResumeOptions& wanted, bool has_trained, Why why) {
  why_ = why;
  if (auto found = restore_newest(wanted)) return found;
  if (has_trained) {
    fail(ErrorCode::invalid_state,
         "{} has no checkpoint to go back to, and the tracked state has been trained, so it is not that of "
         "step 0; go on training, or start again with a new model and a new Manager",
         context_.directory.native());
  }
  if (!wanted.init_from.empty()) {
    restore_weights(wanted);
  } else if (wanted.required) {
    fail(ErrorCode::not_found, "{} has no checkpoint, and one is required", context_.directory.native());
  } else if (team_.is_leader() && !group_entries({context_, ""}, context_.directory).empty()) {
    context_.log.warn(
        "starting from step 0; to go on from another tool's checkpoint in {}, use `ckpt import`",
        context_.directory.native());
  }
  return std::nullopt;
}

}  // namespace ckpt::internal
