#include <algorithm>
#include <utility>

#include "base/names.hpp"
#include "base/parallel.hpp"
#include "events/events.hpp"
#include "formats/fail.hpp"
#include "mirror/backend.hpp"
#include "mirror/parts.hpp"
#include "mirror/removal.hpp"
#include "store/open_checkpoint.hpp"
#include "store/policy_file.hpp"
#include "store/reference.hpp"
#include "store/resolve.hpp"
#include "store/rewind.hpp"
#include "store/rollback.hpp"
#include "store/verify.hpp"

namespace ckpt::internal {
namespace {

constexpr double log_poll_seconds = 5;

CheckpointInfo as_mirrored(CheckpointInfo info) {
  info.mirrored = info.status == Status::ok;
  return info;
}

// Reads the mirror's log, and adds the changes that no owner has logged yet.
class MirrorEvents {
 public:
  explicit MirrorEvents(const Mirror& mirror)
      : mirror_(mirror),
        view_(nullptr, std::make_shared<MirrorFiles>(), "/"),
        reader_(Context{.directory = "/", .fs = &view_}) {}

  std::vector<Json> next() {
    if (steady_seconds() < next_look_) return {};
    const auto scan = mirror_.scan();
    const std::string name(events_name);
    const auto log = scan->files().listing.find(name);
    if (log != scan->files().listing.end() &&
        log->second.modified != std::exchange(modified_, log->second.modified))
      view_.set_file(events_name, mirror_.get_texts({name})[name]);
    std::vector<Json> events = reader_.next();
    std::erase_if(events, [&](const Json& it) { return std::ranges::count(shown_, it) > 0; });
    for (const Change& change : scan->changes()) {
      const Json event = event_of(change);
      if (std::ranges::count(shown_, event) > 0) continue;
      shown_.push_back(event);
      if (std::ranges::count(events, event) == 0) events.push_back(event);
    }
    std::ranges::stable_sort(events, {}, [](const Json& it) { return text_in(it, "time"); });
    next_look_ = steady_seconds() + log_poll_seconds;
    return events;
  }

 private:
  Mirror mirror_;
  MirrorView view_;
  EventReader reader_;
  std::optional<Timestamp> modified_;
  std::vector<Json> shown_;
  double next_look_ = 0;
};

// Every call takes a new look at the mirror. Changes are written as records, which the owner merges.
class MirrorBackend final : public Backend {
 public:
  explicit MirrorBackend(Context located)
      : Backend(std::move(located)), mirror_(context, parse_address(context.directory)) {
    if (scan()->is_empty()) fail(ErrorCode::not_found, "{} holds no run", context.directory.native());
  }

  std::vector<CheckpointInfo> list(bool all) const override {
    const auto now = scan();
    std::vector<CheckpointInfo> infos;
    for (const Item& item : now->catalog().items()) {
      if (context.only.empty() ? all || item.live : item.name() == context.only)
        infos.push_back(as_mirrored(now->catalog().info(item)));
    }
    mark_best(now->catalog(), infos);
    return infos;
  }

  CheckpointInfo find(std::string_view ref) const override {
    const auto now = scan();
    return as_mirrored(now->catalog().info(item_for(*now, ref)));
  }

  Checkpoint open(std::string_view ref) const override {
    constexpr int attempts = 3;
    for (int attempt = 1;; ++attempt) {
      const auto now = scan();
      const Item& item = item_for(*now, ref);
      try {
        const auto opened = with_context(item.name(), [&] {
          return std::make_shared<OpenCheckpoint>(now->catalog(), item, worker_count());
        });
        opened->file_system = now->view();
        opened->info.mirrored = true;
        return Contents::to_checkpoint(opened);
      } catch (const Error& error) {
        if (error.code() != ErrorCode::not_found || attempt == attempts) throw;
      }
    }
  }

  RunStatus status() const override { return status_of(scan_with_writer()->catalog()); }

  Liveness liveness(std::chrono::seconds stall_timeout) const override {
    return liveness_in(*scan_with_writer(), stall_timeout);
  }

  Survey survey(std::chrono::seconds stall_timeout) const override {
    const auto now = scan_with_writer();
    return survey_run(now->catalog(), liveness_in(*now, stall_timeout));
  }

  std::vector<CheckpointInfo> verify(std::optional<std::string_view> ref) const override {
    const auto now = scan();
    const bool is_one = ref || !context.only.empty();
    std::vector<CheckpointInfo> infos;
    // The items are copied, because recording a result changes the catalog that they are in.
    for (const Item& item :
         is_one ? std::vector{item_for(*now, ref.value_or("latest"))} : now->catalog().items()) {
      if (is_one && !item.entry.is_committed())
        fail(ErrorCode::invalid_state, "{} is incomplete: {}", item.name(), item.entry.problem);
      try {
        note_damage(*now, item, infos.emplace_back(as_mirrored(verify_item(now->catalog(), item))));
      } catch (const Error& error) {
        if (error.code() != ErrorCode::not_found || is_one) throw;  // It was pruned after the scan.
      }
    }
    return infos;
  }

  PruneReport prune(const PruneOptions& options) const override {
    std::set<std::string> checked;
    return prune_mirror(mirror_, scan(), [this] { return scan(); }, options, checked);
  }

  RollbackReport rollback(std::string_view ref, bool dry_run) const override {
    const auto now = scan();
    const std::string id = item_for(*now, ref).name();
    return move_line(*now, internal::rollback(now->context(), id, true), {.kind = Change::Kind::rollback},
                     dry_run);
  }

  RollbackReport rewind(const RollbackTarget& target, bool dry_run) const override {
    const auto now = scan();
    return move_line(*now, internal::rollback(now->context(), target, true),
                     {.kind = Change::Kind::rollback, .window = target.window}, dry_run);
  }

  Windows windows(const std::string& id) const override { return windows_of(scan()->catalog(), id); }

  RollbackReport undo_rollback(bool dry_run) const override {
    const auto now = scan();
    return move_line(*now, internal::undo_rollback(now->context(), true), {.kind = Change::Kind::undo},
                     dry_run);
  }

  CheckpointInfo set_pinned(std::string_view ref, bool pinned) const override {
    const auto now = scan();
    return change(*now, own_item(*now, ref), {.kind = pinned ? Change::Kind::pin : Change::Kind::unpin});
  }

  CheckpointInfo record(std::string_view ref, const Metrics& metrics) const override {
    if (metrics.contains("")) fail(ErrorCode::invalid_argument, "a metric needs a name");
    const auto now = scan();
    const Item& item = own_item(*now, ref);
    const std::string name = MirrorFiles::name_in(item.name(), metrics_name);
    Metrics merged = metrics;
    merged.merge(metrics_in(now->files(), item.name()));
    return change(*now, item, {.kind = Change::Kind::metrics, .metrics = metrics},
                  {{name, encode_metrics(merged)}});
  }

  Retention policy() const override { return read_policy(scan()->context()); }

  Retention set_policy(const Retention& changes, const std::vector<std::string>& unset) const override {
    Change change{.kind = Change::Kind::policy, .settings = to_settings(changes)};
    from_settings(change.settings);  // This throws for a bad value.
    for (const std::string& name : unset) change.settings.emplace(setting_named(name).name, "");
    const auto now = scan();
    mirror_.publish(*now, std::move(change));
    return read_policy(now->context());
  }

  RollbackTarget before_spike(bool skips_data) const override {
    return (skips_data ? before_window_of_newest_spike : before_newest_spike)(scan()->catalog());
  }

  std::function<std::vector<Json>()> events() const override {
    return [events = std::make_shared<MirrorEvents>(mirror_)] { return events->next(); };
  }

 private:
  std::shared_ptr<MirrorScan> scan() const { return mirror_.scan(); }

  std::shared_ptr<MirrorScan> scan_with_writer() const {
    auto now = scan();
    const std::string name(writer_name);
    if (now->files().has(name)) now->view()->set_file(writer_name, mirror_.get_texts({name})[name]);
    return now;
  }

  static Liveness liveness_in(const MirrorScan& now, std::chrono::seconds stall_timeout) {
    Timestamp heard;
    for (const auto& [name, file] : now.files().listing) heard = std::max(heard, file.modified);
    return judge_liveness(now.context(), stall_timeout, heard);
  }

  const Item& item_for(const MirrorScan& now, std::string_view ref) const {
    return resolve(now.catalog(), !context.only.empty() && Reference(ref).is_latest() ? context.only : ref);
  }

  const Item& own_item(const MirrorScan& now, std::string_view ref) const {
    const Item& item = item_for(now, ref);
    if (!item.entry.manifest)
      fail(ErrorCode::invalid_state, "{} is incomplete or has a damaged manifest", item.name());
    if (!item.ours)
      fail(ErrorCode::invalid_state, "{} is not this run's own, so it is never pruned or changed",
           item.name());
    return item;
  }

  // A prune that has not seen the record may be deleting the checkpoint, so this checks afterwards that the
  // checkpoint is still there.
  CheckpointInfo change(MirrorScan& now, const Item& item, Change wanted, Texts other_files = {}) const {
    const std::string id = wanted.id = item.name();
    wanted.sequence = item.sequence;
    std::vector<std::string> written;
    for (const auto& [name, text] : other_files) written.push_back(name);
    written.push_back(mirror_.publish(now, std::move(wanted), std::move(other_files)));
    const auto after = scan();
    if (after->files().has(id, manifest_name))
      return as_mirrored(after->catalog().info(*after->catalog().named(id)));
    mirror_.remote().remove(written);
    fail(ErrorCode::not_found, "{} has just been deleted", id);
  }

  RollbackReport move_line(MirrorScan& now, RollbackReport report, const Change& move, bool dry_run) const {
    if (!dry_run) change(now, own_item(now, report.latest.id), move);
    return report;
  }

  // Damage that every scan finds, such as a missing file, needs no record.
  void note_damage(MirrorScan& now, const Item& item, const CheckpointInfo& found) const {
    if (!item.ours || item.entry.status != Status::ok || found.status == Status::unreadable ||
        found.status == item.status)
      return;
    try {
      mirror_.publish(now, {.kind = Change::Kind::damage,
                            .id = item.name(),
                            .sequence = item.sequence,
                            .problem = found.problem});
    } catch (const Error& error) {
      context.log.warn("the result of verifying {} could not be recorded in the mirror: {}", item.name(),
                       error.what());
    }
  }

  Mirror mirror_;
};

}  // namespace

bool is_mirror(const Context& context) {
  return is_url(context.directory) || try_status(*context.fs, context.directory / records_folder_name);
}

Context locate_mirror(Context context) {
  Address address = parse_address(context.directory);
  const Path path = address.text;
  if (address.kind != Address::Kind::directory && step_in_name(path.filename().native()) &&
      address.path.find('/') != std::string::npos) {
    context.only = path.filename();
    address = parse_address(path.parent_path());
  }
  context.directory = address.text;
  return context;
}

std::shared_ptr<Backend> mirror_backend(Context context) {
  return std::make_shared<MirrorBackend>(locate_mirror(std::move(context)));
}

}  // namespace ckpt::internal
