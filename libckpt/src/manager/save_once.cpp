#include "manager/save_once.hpp"

#include <algorithm>
#include <cmath>

#include "formats/fail.hpp"
#include "formats/tree/walk.hpp"
#include "manager/options.hpp"
#include "pipeline/parallel.hpp"
#include "pipeline/shares.hpp"
#include "ranks/message.hpp"

namespace ckpt::internal {
namespace {

// A trainer that stops naming a setting removes it. One call changes only the settings that it names.
Options options_for_one_call(const Context& context, const Options& options) {
  Options checked = validated(options);
  if (const auto stored = read_state(context); stored && stored->trainer_policy)
    checked.retention = overridden(from_settings(*stored->trainer_policy), options.retention);
  return checked;
}

Metadata join_live_line(StoreWriter& writer, const Context& context, Metadata metadata) {
  Progress& at = metadata.at;
  const Item* latest = writer.catalog().latest();
  if (at.step < 0) at.step = latest ? latest->entry.step + 1 : 1;
  if (latest && at.step < latest->entry.step) {
    fail(ErrorCode::invalid_state,
         "step {} is below the latest checkpoint of {}, at step {}; roll back first", at.step,
         context.directory.native(), latest->entry.step);
  }
  if (latest) writer.continue_from(*latest);
  const std::int64_t major_every = writer.policy().major_every.value_or(0);
  if (major_every > 0 && at.step % major_every == 0) metadata.kind = Kind::major;
  if (metadata.timestamp == Timestamp{}) metadata.timestamp = context.now();
  metadata.finite = std::isfinite(metadata.loss.value_or(0));
  return metadata;
}

CheckpointInfo finish_call(StoreWriter& writer) {
  writer.mark_finished();
  const Item* saved = writer.catalog().latest();
  if (!saved) {
    fail(ErrorCode::io, "the checkpoint was saved in {}, and can't be seen there",
         writer.catalog().context().directory.native());
  }
  return writer.catalog().info(*saved);
}

}  // namespace

CheckpointInfo save_once(const std::filesystem::path& directory, const Options& options, const Map& state,
                         Metadata metadata) {
  const Progress& at = metadata.at;
  if (std::min({at.step, at.epoch, at.batch_index}) < 0)
    fail(ErrorCode::invalid_argument, "the progress at step {} has a negative count", at.step);
  const Context context{normalized(directory), Log(options.log)};
  const Options checked = options_for_one_call(context, options);
  Saver saver(context, checked);
  metadata =
      saver.with_writer([&](StoreWriter& writer) { return join_live_line(writer, context, metadata); });
  saver.save([&] { return state; }, checked.config, {.metadata = metadata, .durable = true});
  return saver.with_writer(finish_call);
}

PlannedSave::PlannedSave(const std::filesystem::path& directory, const Options& options,
                         const Metadata& metadata)
    : context_{normalized(directory), Log(options.log)},
      options_(options_for_one_call(context_, options)),
      saver_(context_, options_),
      manifest_(saver_.with_writer(
          [&](StoreWriter& writer) { return writer.begin(join_live_line(writer, context_, metadata)); })) {}

PlannedSave::~PlannedSave() {
  try {
    if (is_open_) saver_.with_writer([&](StoreWriter& writer) { writer.give_up(manifest_); });
  } catch (const std::exception& error) {
    context_.log.write(LogLevel::warning, error.what());
  }
}

std::string PlannedSave::write_share(const Path& folder, int rank, const List& boxes, const Map& values) {
  Snapshot snapshot({{"boxes", boxes}, {"values", values}}, {}, {.is_given = true});
  NamedTensorIds ids;
  for (const Value& box : snapshot.state.at("boxes").as<List>()) {
    const List& pair = box.as<Tuple>().items;
    ids.emplace_back(pair.at(0).as<std::string>(), pair.at(1).as<SavedTensor>().id);
  }
  FileSystem& fs = real_file_system();
  const Written written = SnapshotWriter(worker_count()).write(snapshot, fs, folder / data_name(rank), false);
  sync_directory(fs, folder);
  return pack(encode_share(written, ids, snapshot.state.at("values").as<Map>()));
}

CheckpointInfo PlannedSave::commit(const Map& outline, const std::vector<std::string>& messages) {
  const auto fill = [&](const Path& folder, Manifest& manifest) {
    List shares;
    for (const std::string& message : messages) shares.push_back(unpack(message));
    const JoinedShares joined(shares);
    Map values;
    for (const Map& own : joined.own) {
      for (const auto& [name, value] : own) values.set(name, value);
    }
    const Value state = map_leaves(outline, "", [&](const std::string& /*path*/, const Value& leaf) -> Value {
      const auto* name = leaf.get_if<std::string>();
      if (!name) return leaf;
      return values.find(*name) ? values.at(*name) : joined.named(*name);
    });
    manifest.metadata.at.world_size = std::ssize(messages);
    write_index(joined.written, encode_trees(state, options_.config), *context_.fs, folder, manifest);
  };
  if (!std::exchange(is_open_, false)) fail(ErrorCode::invalid_state, "this save is over");
  return saver_.with_writer([&](StoreWriter& writer) {
    writer.finish(manifest_, fill);
    writer.prune();
    return finish_call(writer);
  });
}

}  // namespace ckpt::internal
