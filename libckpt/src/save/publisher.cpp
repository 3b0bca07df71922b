#include "save/publisher.hpp"

#include <algorithm>

#include "events/events.hpp"
#include "formats/text/units.hpp"
#include "mirror/parts.hpp"

namespace ckpt::internal {
namespace {

std::uint64_t with_margin(std::uint64_t bytes) { return bytes + bytes / 10; }

}  // namespace

Publisher::Publisher(const Context& context, const Options& options, bool is_leader, WriterKind kind,
                     const Mirroring* mirroring)
    : context_(context), mirroring_(mirroring), watches_disk_(is_leader && options.health.enabled) {
  if (!is_leader) return;
  writer_.emplace(context, options.retention, kind, mirroring != nullptr);
  note_policy();
  if (const Item* latest = writer_->catalog().latest()) {
    note_size_of(*latest);
    if (latest->entry.manifest) raw_bytes_ = latest->entry.manifest->tensor_bytes;
  }
  check_disk();
}

void Publisher::note_size_of(const Item& checkpoint) {
  expected_bytes_ = checkpoint.entry.bytes;
  if (checkpoint.metadata() && checkpoint.metadata()->kind == Kind::minor)
    linked_bytes_ = checkpoint.entry.bytes - checkpoint.entry.unshared_bytes;
}

// Tensors that are new since the last save are taken not to compress.
void Publisher::scale_expected_size(std::uint64_t raw_bytes) {
  if (raw_bytes >= raw_bytes_) {
    expected_bytes_ += raw_bytes - raw_bytes_;
  } else {
    const double share = static_cast<double>(raw_bytes) / static_cast<double>(raw_bytes_);
    expected_bytes_ = static_cast<std::uint64_t>(static_cast<double>(expected_bytes_) * share);
  }
  raw_bytes_ = raw_bytes;
}

std::uint64_t Publisher::expected_new_bytes() const {
  return may_link_ && linked_bytes_ < expected_bytes_ ? expected_bytes_ - linked_bytes_ : expected_bytes_;
}

void Publisher::when_idle(std::function<void(StoreWriter&)> action) {
  const std::scoped_lock guard(mutex_);
  deferred_.push_back(std::move(action));
  if (!is_saving_) run_deferred();
}

void Publisher::run_deferred() noexcept {
  for (const auto& action : std::exchange(deferred_, {})) {
    try {
      action(*writer_);
    } catch (const std::exception& error) {
      context_.log.write(LogLevel::warning, error.what());
    }
  }
}

void Publisher::start_save() {
  const std::scoped_lock guard(mutex_);
  is_saving_ = true;
}

void Publisher::end_save() noexcept {
  const std::scoped_lock guard(mutex_);
  run_deferred();
  is_saving_ = false;
}

void Publisher::check_room(std::uint64_t raw_bytes, bool may_link) {
  const std::scoped_lock guard(mutex_);
  if (raw_bytes > 0) scale_expected_size(raw_bytes);
  may_link_ = may_link;
  try {
    if (writer_ && context_.fs->free_bytes(context_.directory) < with_margin(expected_new_bytes()))
      writer_->make_room(expected_new_bytes(), false);
  } catch (const Error&) {
    // Ignored: some file systems can't tell their free space.
  }
  check_disk();
}

bool Publisher::make_room_for_raw_size() {
  const std::scoped_lock guard(mutex_);
  return writer_ && writer_->make_room(std::max(raw_bytes_, expected_bytes_), false) > 0;
}

bool Publisher::is_in_parts(const Metadata& metadata) const {
  return mirroring_ && mirroring_->has_separate_disks() && !metadata.first_rank_only;
}

Path Publisher::folder_of(const Manifest& manifest) const {
  const std::string& id = manifest.identity.id;
  return is_in_parts(manifest.metadata) ? parts_folder(context_, id) : context_.directory / id;
}

Manifest Publisher::begin(const Metadata& metadata) {
  if (!is_in_parts(metadata)) return with_writer([&](StoreWriter& writer) { return writer.begin(metadata); });
  auto [manifest, origin] =
      with_writer([&](StoreWriter& writer) { return writer.begin_elsewhere(metadata); });
  begin_parts(context_, manifest.identity.id, origin);
  return manifest;
}

// The next save removes parts that have no manifest, on every host.
void Publisher::give_up(const Manifest& manifest) {
  if (!is_in_parts(manifest.metadata)) with_writer([&](StoreWriter& writer) { writer.give_up(manifest); });
}

void Publisher::commit(Manifest& manifest, const Fill& fill) {
  try {
    fill(folder_of(manifest), manifest);
  } catch (...) {
    give_up(manifest);
    throw;
  }
  with_writer([&](StoreWriter& writer) {
    if (!is_in_parts(manifest.metadata)) return writer.commit(manifest);
    finish_parts(context_, manifest);
    writer.note_saved(manifest);
    writer.catalog().reload_mirror();
  });
}

void Publisher::after_commit(const std::string& id) {
  with_writer([&](StoreWriter& writer) {
    if (const Item* item = writer.catalog().named(id)) {
      note_size_of(*item);
      if (item->is_sound() && !item->metadata()->finite)
        context_.log.warn("{} holds NaN, or its loss is not finite; resume will pass over it", id);
    }
    run_deferred();
    writer.prune();
    check_disk();
  });
}

bool Publisher::check_disk() {
  if (!watches_disk_ || expected_bytes_ == 0) return false;
  try {
    const std::uint64_t needed = with_margin(expected_bytes_);
    if (context_.fs->free_bytes(context_.directory) < needed) writer_->prune();
    const std::uint64_t free = context_.fs->free_bytes(context_.directory);
    const bool is_low = free < needed && free + writer_->make_room(expected_new_bytes(), true) < needed;
    if (!std::exchange(disk_low_, is_low) && is_low) {
      const std::string message = fmt::format(
          "the next checkpoint needs about {} and {} has {} free; the policy lets nothing more be pruned",
          format_size(expected_bytes_), context_.directory.native(), format_size(free));
      context_.log.warn("{}; free some space, or keep fewer checkpoints", message);
      note_event(context_, "alarm", "", message);
    }
    return free < 2 * needed;
  } catch (const Error&) {
    return false;  // Some file systems can't tell their free space.
  }
}

bool Publisher::check_store() {
  const std::unique_lock guard(mutex_, std::try_to_lock);
  if (!guard || !writer_ || is_saving_) return false;  // A save does these checks itself.
  writer_->reload_policy();
  note_policy();
  return check_disk();
}

}  // namespace ckpt::internal
