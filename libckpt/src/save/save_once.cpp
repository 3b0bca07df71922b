#include "save/save_once.hpp"

#include "base/parallel.hpp"
#include "formats/fail.hpp"
#include "formats/tree/walk.hpp"
#include "pipeline/missing_values.hpp"
#include "pipeline/rank_output.hpp"
#include "ranks/message.hpp"
#include "save/options.hpp"
#include "save/rules.hpp"
#include "store/visibility.hpp"

namespace ckpt::internal {
namespace {

// A Manager that stops naming a retention setting removes it. A single call must not, so it starts from the
// settings that were stored last.
Options options_for_one_call(const Context& context, const Options& options) {
  Options checked = validated(options);
  try {
    if (const auto stored = read_state(context); stored && stored->trainer_policy)
      checked.retention = overridden(from_settings(*stored->trainer_policy), options.retention);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::damaged) throw;  // The writer repairs a damaged state.
  }
  return checked;
}

// Returns whether the save can be uploaded.
bool continue_from_latest(Saver& saver, Progress& at) {
  return saver.publisher().with_writer([&](StoreWriter& writer) {
    const bool is_connected = saver.mirroring() && saver.mirroring()->connect_single_save(writer);
    const Catalog& catalog = writer.catalog();
    const Item* latest = catalog.latest();
    const std::vector<MirroredCheckpoint> elsewhere = catalog.live_elsewhere();
    const bool is_elsewhere = !elsewhere.empty() && (!latest || elsewhere.back().sequence > latest->sequence);
    const bool is_first = !latest && !is_elsewhere;
    const std::int64_t last_step = is_elsewhere ? elsewhere.back().step : latest ? latest->entry.step : 0;
    if (at.step < 0) at.step = last_step + 1;
    if (!is_first) check_order(at, last_step, catalog.context().directory, "roll back first");
    if (latest) writer.continue_from(*latest);
    if (is_elsewhere) writer.set_parent(elsewhere.back().id);
    return is_connected;
  });
}

void upload_and_wait(Saver& saver) {
  saver.mirroring()->start_uploads();
  saver.mirroring()->wait(Mirroring::Wait::end);
  saver.publisher().with_writer([](StoreWriter& writer) { writer.catalog().reload_mirror(); });
}

// The run is not marked finished, because its caller may be a trainer that goes on, or stalls.
CheckpointInfo finish_call(StoreWriter& writer) {
  const Item* saved = writer.catalog().latest();
  if (!saved) {
    fail(ErrorCode::io, "the checkpoint was saved in {}, and can't be seen there",
         writer.catalog().context().directory.native());
  }
  return writer.catalog().info(*saved);
}

}  // namespace

CheckpointInfo save_once(const Context& context, const Options& options, const Map& state, Metadata metadata,
                         const SaveWrapper& wrapper) {
  check_counts(metadata.at);
  const Options checked = options_for_one_call(context, options);
  Team alone;
  Saver saver(context, checked, alone, WriterKind::single_save);
  const bool uploads = continue_from_latest(saver, metadata.at);
  const auto save = [&] { saver.save([&] { return state; }, {.metadata = metadata, .durable = true}); };
  if (wrapper) {
    wrapper(saver.publisher(), save);
  } else {
    save();
  }
  if (uploads) upload_and_wait(saver);
  return saver.publisher().with_writer(finish_call);
}

PlannedSave::PlannedSave(Context context, const Options& options, Metadata metadata)
    : context_(std::move(context)),
      options_(options_for_one_call(context_, options)),
      saver_(context_, options_, team_, WriterKind::single_save) {
  uploads_ = continue_from_latest(saver_, metadata.at);
  check_counts(metadata.at);
  saver_.publisher().check_room(0, false);
  manifest_ = saver_.begin(std::move(metadata));
}

PlannedSave::~PlannedSave() {
  try {
    if (is_open_) saver_.publisher().give_up(manifest_);
  } catch (const std::exception& error) {
    context_.log.write(LogLevel::warning, error.what());
  }
}

std::string PlannedSave::write_rank(const Context& folder, int rank, const List& shards, const Map& values) {
  // Another host may take a while to see the folder.
  if (!wait_until_visible([&] { return folder.fs->status(folder.directory / origin_name).has_value(); }))
    fail(ErrorCode::io,
         "{}, which rank 0 has made, can't be seen here; check that all ranks share that file system",
         folder.directory.native());
  Snapshot snapshot({{"shards", shards}, {"values", values}}, {}, {.prepartitioned = true});
  NamedTensorIds ids;
  for (const Value& shard : snapshot.state.at("shards").as<List>()) {
    const List& pair = shard.as<Tuple>().items;
    ids.emplace_back(pair.at(0).as<std::string>(), pair.at(1).as<SavedTensor>().id);
  }
  const Written written =
      SnapshotWriter(worker_count()).write(snapshot, *folder.fs, folder.directory / data_name(rank), false);
  sync_directory(*folder.fs, folder.directory);
  return pack(encode_rank_output(written, ids, snapshot.state.at("values").as<Map>()));
}

CheckpointInfo PlannedSave::commit(const Map& outline, const std::vector<std::string>& messages) {
  const auto fill = [&](const Path& folder, Manifest& manifest) {
    List outputs;
    for (const std::string& message : messages) outputs.push_back(unpack(message));
    const MergedOutputs merged(outputs);
    Map values;
    for (const Map& own : merged.own) {
      for (const auto& [name, value] : own) values.set(name, value);
    }
    const Value state = map_leaves(outline, "", [&](const std::string& /*path*/, const Value& leaf) -> Value {
      const auto* name = leaf.get_if<std::string>();
      if (!name) return leaf;
      return values.find(*name) ? values.at(*name) : merged.named(*name);
    });
    saver_.warn_of_missing(state.as<Map>());
    manifest.lacks_values = !missing_values(state.as<Map>()).empty();
    manifest.metadata.at.world_size = std::ssize(messages);
    write_index(merged.written, encode_trees(state, options_.config), *context_.fs, folder, manifest);
  };
  if (!std::exchange(is_open_, false))
    fail(ErrorCode::invalid_state, "this save has already been committed, or has failed");
  saver_.publisher().commit(manifest_, fill);
  saver_.publisher().after_commit(manifest_.identity.id);
  if (uploads_) upload_and_wait(saver_);
  return saver_.publisher().with_writer(finish_call);
}

}  // namespace ckpt::internal
