#include <utility>

#include "foreign/items.hpp"
#include "formats/fail.hpp"
#include "manager/restore.hpp"
#include "manager/run.hpp"
#include "pipeline/parallel.hpp"
#include "store/newest_good.hpp"

namespace ckpt::internal {

Value Run::stored_config() {
  wait();
  Value config;
  saver_.with_writer([&](StoreWriter& writer) {
    // Quietly, since resume() will say what it passes over. NaN in the weights is no fault of the config.
    const Search search{.accept_unhealthy = true, .log = Log([](LogLevel, std::string_view) {})};
    use_newest_good(writer.catalog(), search,
                    [&](OpenCheckpoint& checkpoint) { config = checkpoint.reader.index().config; });
  });
  return config;
}

void Run::init_from(const ResumeOptions& options) {
  Context source = context_;
  source.directory = options.init_from;
  source = with_context("init_from", [&] { return locate(source); });
  Catalog catalog(source);
  const Search search{worker_count(options_.threads), options.accept_unhealthy, false, context_.log};
  const auto id = use_newest_good(catalog, search, [&](OpenCheckpoint& checkpoint) {
    restore(tracked_, checkpoint.reader, {options.only, options.skip, true}, context_.log, restored_);
  });
  if (!id) fail(ErrorCode::not_found, "init_from: {} has no checkpoint", source.directory.native());
  const std::string path = source.directory / *id;
  context_.log.info("starting from the weights of {}", path);
  note_event(context_, "initialized", "", path);
}

void Run::start_at(const Metadata& metadata) {
  at_ = saved_ = metadata.at;
  info_ = {metadata.loss, metadata.metrics};
  latest_step_ = metadata.at.step;
  // A size that the user has changed since wins over one that we had reduced.
  const bool same_wish = metadata.full_micro_batch_size == options_.micro_batch_size;
  micro_batch_size_ = same_wish ? metadata.micro_batch_size : options_.micro_batch_size;
  if (micro_batch_size_ != options_.micro_batch_size) {
    context_.log.warn("going on with micro-batches of {}, as reduced earlier in this run", micro_batch_size_);
  }
}

Progress Run::resume(const ResumeOptions& options) {
  wait();
  const Phase before = std::exchange(phase_, Phase::restore_failed);
  const bool was_restored = std::exchange(restored_, false);
  const Selection selection = options.init_from.empty() ? Selection{options.only, options.skip} : Selection{};
  std::optional<Metadata> found;
  try {
    saver_.with_writer([&](StoreWriter& writer) {
      writer.catalog().rescan();
      const Search search{worker_count(options_.threads), options.accept_unhealthy, true, context_.log};
      const auto id = use_newest_good(writer.catalog(), search, [&](OpenCheckpoint& checkpoint) {
        restore(tracked_, checkpoint.reader, selection, context_.log, restored_);
        found = checkpoint.info.metadata;
        const Value& config = checkpoint.reader.index().config;
        if (options_.config.is_none()) options_.config = config;
        if (config.is_none()) return;
        for (const std::string& line : config_differences(config, options_.config))
          context_.log.warn("{}", line);
      });
      if (!id) return;
      writer.continue_from(*writer.catalog().named(*id));
      context_.log.info("resumed from {}", *id);
      note_event(context_, "resumed", *id, "");
    });
    if (!found && !options.init_from.empty()) {
      init_from(options);
    } else if (!found && options.required) {
      fail(ErrorCode::not_found, "{} has no checkpoint, and one is required", context_.directory.native());
    } else if (!found && has_foreign_names(*context_.fs, context_.directory)) {
      context_.log.warn(
          "starting from step 0; to go on from another tool's checkpoint in {}, use `ckpt import`",
          context_.directory.native());
    }
  } catch (...) {
    // With nothing changed the trainer may track more, or go on as it was.
    if (!restored_) phase_ = before;
    restored_ = was_restored;
    gave_up_ = true;
    throw;
  }
  if (found) start_at(*found);
  phase_ = Phase::training;
  gave_up_ = false;
  open_step_.reset();
  const Progress at = found ? found->at : Progress{};
  schedule_.restart(at, machine_.seconds());
  tracked_.find_devices();
  watch_devices();
  devices_known_ = false;  // the model may yet be moved
  return at;
}

}  // namespace ckpt::internal
