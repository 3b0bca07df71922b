#include <algorithm>
#include <type_traits>
#include <utility>

#include "formats/fail.hpp"
#include "formats/text/units.hpp"
#include "mirror/arrivals.hpp"
#include "mirror/backend.hpp"
#include "mirror/link.hpp"
#include "store/native_backend.hpp"
#include "store/reference.hpp"
#include "store/repair.hpp"

namespace ckpt::internal {
namespace {

// Passes each call to the directory's own backend. If the call may concern a checkpoint that is only in the
// mirror, that backend gets a view of both places.
class RunBackend final : public Backend {
 public:
  explicit RunBackend(Context located) : Backend(std::move(located)), local_(native_backend(context)) {}

  std::vector<CheckpointInfo> list(bool all) const override { return local_->list(all); }
  RunStatus status() const override { return local_->status(); }
  PruneReport prune(const PruneOptions& options) const override { return local_->prune(options); }

  Liveness liveness(std::chrono::seconds stall_timeout) const override {
    return local_->liveness(stall_timeout);
  }

  Survey survey(std::chrono::seconds stall_timeout) const override {
    const std::optional<MirrorRecord> record = own_record();
    if (!record || record->address.empty()) return local_->survey(stall_timeout);
    auto [catalog, found] = survey_directory(context, stall_timeout);
    RunSummary& run = found.summary;
    run.mirror = record->address;
    for (const std::string& id : record->sends ? not_arrived(catalog) : std::vector<std::string>()) {
      const Item* item = catalog.named(id);
      const auto part =
          item ? std::nullopt : try_status(*context.fs, context.directory / parts_folder_name / id);
      const Timestamp saved = item ? item->metadata()->timestamp : part ? part->modified : context.now();
      run.mirror_lag =
          std::max(run.mirror_lag, std::chrono::floor<std::chrono::seconds>(context.now() - saved));
      ++run.mirror_waiting;
    }
    if (run.mirror_lag > stall_timeout)
      run.problems.push_back(fmt::format("the mirror is {} behind", format_duration(run.mirror_lag)));
    return found;
  }

  std::vector<MirroredCheckpoint> live_elsewhere() const override {
    return own_record() ? catalog_for_reading(context).live_elsewhere() : std::vector<MirroredCheckpoint>();
  }

  CheckpointInfo find(std::string_view ref) const override {
    return retry_if_evicted([&] { return places_for(ref).backend->find(ref); });
  }

  Checkpoint open(std::string_view ref) const override {
    return retry_if_evicted([&] {
      const Places places = places_for(ref);
      Checkpoint checkpoint = places.backend->open(ref);
      Contents::of(checkpoint).file_system = places.view;
      return checkpoint;
    });
  }

  std::vector<CheckpointInfo> verify(std::optional<std::string_view> ref) const override {
    return retry_if_evicted([&] {
      const auto id = ref ? id_only_in_mirror(*ref) : std::nullopt;
      return id ? stored_mirror()->verify(*id) : local_->verify(ref);
    });
  }

  RollbackReport rollback(std::string_view ref, bool dry_run) const override {
    return retry_if_evicted([&] { return places_for(ref, true).backend->rollback(ref, dry_run); });
  }

  RollbackReport rewind(const RollbackTarget& target, bool dry_run) const override {
    return retry_if_evicted([&] { return places_for(target.id, true).backend->rewind(target, dry_run); });
  }

  Windows windows(const std::string& id) const override {
    return retry_if_evicted([&] { return places_for(id).backend->windows(id); });
  }

  RollbackReport undo_rollback(bool dry_run) const override {
    const auto is_abandoned = [](const MirroredCheckpoint& it, const Catalog& catalog) {
      return !Line(catalog.state().moves).contains(it.sequence);
    };
    return places_if(is_abandoned).backend->undo_rollback(dry_run);
  }

  // A prune on the mirror must know of the pin at once, because no other copy is left.
  CheckpointInfo set_pinned(std::string_view ref, bool pinned) const override {
    return retry_if_evicted([&] {
      const auto id = id_only_in_mirror(ref);
      if (!id) return local_->set_pinned(ref, pinned);
      stored_mirror()->set_pinned(*id, pinned);
      return places_for(*id).backend->set_pinned(*id, pinned);
    });
  }

  // The reference is resolved once, because a score belongs to the checkpoint that it was measured on.
  CheckpointInfo record(std::string_view ref, const Metrics& metrics) const override {
    if (!own_record()) return local_->record(ref, metrics);
    const std::string id = find(ref).id;
    return retry_if_evicted([&] {
      return id_only_in_mirror(id) ? stored_mirror()->record(id, metrics) : local_->record(id, metrics);
    });
  }

 private:
  struct Places {
    std::shared_ptr<MirrorView> view;
    std::shared_ptr<const Backend> backend;
  };
  using Filter = std::function<bool(const MirroredCheckpoint&, const Catalog&)>;

  std::optional<MirrorRecord> own_record() const {
    auto record = context.only.empty() ? read_mirror_record(context) : std::nullopt;
    return record && !record->is_copy ? record : std::nullopt;
  }

  // A checkpoint may be evicted after a call has found it on the local disk. A second try finds it in the
  // mirror.
  template <typename Call>
  std::invoke_result_t<Call> retry_if_evicted(const Call& call) const {
    try {
      return call();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::not_found || !own_record()) throw;
    }
    return call();
  }

  std::shared_ptr<Backend> stored_mirror() const {
    Context remote = context;
    remote.directory = own_record().value_or(MirrorRecord{}).address;
    return mirror_backend(std::move(remote));
  }

  Places places_if(const Filter& may_matter) const {
    const std::optional<MirrorRecord> record = own_record();
    if (!record) return {nullptr, local_};
    const Catalog catalog = catalog_for_reading(context);
    const bool is_needed = std::ranges::any_of(record->checkpoints, [&](const auto& it) {
      return it.second.place == MirroredCheckpoint::Place::mirror && may_matter(it.second, catalog) &&
             !context.fs->status(context.directory / it.first / manifest_name);
    });
    if (!is_needed) return {nullptr, local_};
    const Mirror mirror(context, parse_address(record->address));
    Context both = context;
    const std::shared_ptr<MirrorView> view = mirror.view_with(context, mirror.scan()->files());
    both.fs = view.get();
    return {view, native_backend(std::move(both))};
  }

  // A rollback also changes the checkpoints after its target, or those that it revives.
  Places places_for(std::string_view text, bool moves_line = false) const {
    const Reference ref(text);
    const Path name = Path(ref.lowercase_name()).filename();
    return places_if([&](const MirroredCheckpoint& it, const Catalog& catalog) {
      const bool is_live = Line(catalog.state().moves).contains(it.sequence);
      const bool is_newest = is_live && (!catalog.latest() || it.sequence > catalog.latest()->sequence);
      if (ref.is_best() || ref.is_latest()) return is_newest || (is_live && ref.is_best());
      return it.id == name || it.step == ref.step() || (moves_line && is_newest);
    });
  }

  std::optional<std::string> id_only_in_mirror(std::string_view ref) const {
    const Places places = places_for(ref);
    if (!places.view) return std::nullopt;
    const std::string id = places.backend->find(ref).id;
    return context.fs->status(context.directory / id / manifest_name) ? std::nullopt : std::optional(id);
  }

  std::shared_ptr<const Backend> local_;
};

}  // namespace

std::shared_ptr<Backend> run_backend(Context located) {
  return std::make_shared<RunBackend>(std::move(located));
}

}  // namespace ckpt::internal
