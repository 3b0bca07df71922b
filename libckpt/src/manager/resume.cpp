#include <utility>

#include "foreign/items.hpp"
#include "formats/fail.hpp"
#include "manager/run.hpp"
#include "pipeline/parallel.hpp"
#include "ranks/joint_read.hpp"

namespace ckpt::internal {

Value Run::stored_config() {
  wait();
  Value config;
  const auto read_config = [&](Catalog& catalog) {
    // Quietly, since resume() will say what it passes over. NaN in the weights is no fault of the config.
    const Search search{.accept_unhealthy = true, .log = Log([](LogLevel, std::string_view) {})};
    use_newest_good(catalog, search,
                    [&](OpenCheckpoint& checkpoint) { config = checkpoint.reader.index().config; });
  };
  if (leads()) {
    saver_.with_writer([&](StoreWriter& writer) { read_config(writer.catalog()); });
  } else if (context_.fs->status(context_.directory)) {
    Catalog catalog(context_);
    read_config(catalog);
  }
  return config;
}

void Run::restore_from(TensorReader& reader, const Metadata& metadata, Selection selection) {
  selection.rank = seat_.rank;
  selection.is_added_rank = seat_.rank >= (metadata.first_rank_only ? 1 : metadata.at.world_size);
  restore(tracked_, reader, selection, context_.log, restored_);
}

void Run::init_from(const ResumeOptions& options) {
  Context source = context_;
  source.directory = options.init_from;
  source = with_context("init_from", [&] { return locate(source); });
  std::optional<Catalog> catalog;
  const auto id = use_newest_together(
      team_ ? &*team_ : nullptr, [&]() -> Catalog& { return catalog.emplace(source); }, source,
      {worker_count(options_.threads), options.accept_unhealthy, false, context_.log},
      [&](TensorReader& reader, const Metadata& metadata) {
        restore_from(reader, metadata, {options.only, options.skip, true});
      });
  if (!id) fail(ErrorCode::not_found, "init_from: {} has no checkpoint", source.directory.native());
  const std::string path = source.directory / *id;
  context_.log.info("starting from the weights of {}", path);
  note("initialized", path);
}

std::optional<Metadata> Run::restore_newest(const ResumeOptions& options) {
  const Selection selection = options.init_from.empty() ? Selection{options.only, options.skip} : Selection{};
  std::optional<Metadata> found;
  Value config;
  const auto search = [&](const std::function<Catalog&()>& catalog) {
    return use_newest_together(team_ ? &*team_ : nullptr, catalog, context_,
                               {worker_count(options_.threads), options.accept_unhealthy, true, context_.log},
                               [&](TensorReader& reader, const Metadata& metadata) {
                                 restore_from(reader, metadata, selection);
                                 found = metadata;
                                 config = reader.index().config;
                               });
  };
  const auto id = !leads() ? search({}) : saver_.with_writer([&](StoreWriter& writer) {
    auto chosen = search([&]() -> Catalog& { return writer.catalog().rescan(), writer.catalog(); });
    if (chosen) writer.continue_from(*writer.catalog().named(*chosen));
    return chosen;
  });
  if (!id || !found) return std::nullopt;
  if (options_.config.is_none()) options_.config = config;
  if (!leads()) return found;
  for (const std::string& line :
       config.is_none() ? std::vector<std::string>() : config_differences(config, options_.config))
    context_.log.warn("{}", line);
  if (const std::string change = world_size_change(tracked_, *found, seat_.ranks); !change.empty())
    context_.log.warn("{}", change);
  context_.log.info("resumed from {}", *id);
  note_event(context_, "resumed", *id, "");
  return found;
}

void Run::start_at(const Metadata& metadata) {
  resumed_ = metadata;
  at_ = metadata.at;
  at_->world_size = seat_.ranks;
  saved_ = at_;
  held_.reset();
  info_ = {.loss = metadata.loss, .metrics = metadata.metrics};
  latest_step_ = metadata.at.step;
  settle_micro_batch();
}

Progress Run::resume(const ResumeOptions& options) {
  wait();
  journal_.flush_and_wait();
  join();
  if (team_) team_->begin_again();
  const Phase before = std::exchange(phase_, Phase::restore_failed);
  const bool was_restored = std::exchange(restored_, false);
  std::optional<Metadata> found;
  try {
    found = restore_newest(options);
    if (!found && !options.init_from.empty()) {
      init_from(options);
    } else if (!found && options.required) {
      fail(ErrorCode::not_found, "{} has no checkpoint, and one is required", context_.directory.native());
    } else if (!found && leads() && has_foreign_names(*context_.fs, context_.directory)) {
      context_.log.warn(
          "starting from step 0; to go on from another tool's checkpoint in {}, use `ckpt import`",
          context_.directory.native());
    }
    // A resume is what applies the trainer's policy.
    if (team_) {
      const Meeting meeting = team_->meeting("policy", 0, "to resume");
      agreed_major_every_ =
          team_->decide(meeting, [this] { return saver_.major_every(); }).as<std::int64_t>();
    }
  } catch (...) {
    // With nothing changed the trainer may track more, or go on as it was.
    if (!restored_) phase_ = before;
    restored_ = was_restored;
    gave_up_ = true;
    throw;
  }
  found ? start_at(*found) : note("started", "");
  phase_ = Phase::training;
  gave_up_ = false;
  open_step_.reset();
  Progress at = found ? found->at : Progress{};
  at.world_size = seat_.ranks;
  at.rank = seat_.rank;
  schedule_.restart(at, machine_.seconds());
  restart_journal(at.step);
  if (vote_) vote_->restart(at.step);
  tracked_.find_devices();
  watch_devices();
  devices_known_ = false;  // the model may yet be moved
  return at;
}

}  // namespace ckpt::internal
