#include "save/sharing.hpp"

#include <algorithm>
#include <utility>

#include "pipeline/checkpoint_files.hpp"
#include "store/verify.hpp"

namespace ckpt::internal {
namespace {

// Reloads the checkpoint that was linked to, so that retention counts shared bytes once. If one of its files
// was found damaged, that goes on record, so that retention does not rely on it.
void reload_earlier(const EarlierSave& earlier, const Context& context, Publisher* publisher) {
  const std::string name = earlier.folder.filename();
  try {
    if (publisher) publisher->with_writer([&](StoreWriter& writer) { writer.catalog().reload({name}); });
    if (!earlier.is_damaged) return;
    Catalog now(context);
    if (!now.named(name)) return;
    for (const CheckpointInfo& info : verify_with_linked(now, *now.named(name))) {
      if (info.status == Status::damaged) context.log.warn("{} is damaged: {}", info.id, info.problem);
    }
  } catch (const Error& error) {
    context.log.warn("{}: {}", name, error.what());
  }
}

// Returns true if state.json can't be read, because it may then hold new damage.
bool has_new_damage(const Context& context, std::map<std::int64_t, std::string>& known) {
  try {
    const auto before = std::exchange(known, read_state(context).value_or(StoreState{}).damage);
    return !std::ranges::includes(before, known);
  } catch (const Error&) {
    return true;
  }
}

}  // namespace

void Sharing::look_in(const Catalog& catalog) {
  if (earlier_) return;
  const auto found = std::find_if(catalog.items().rbegin(), catalog.items().rend(), [&](const Item& it) {
    return it.live && it.is_sound() && it.is_removable() && takes_part(it.metadata()->kind);
  });
  if (found == catalog.items().rend()) return;
  const Path folder = catalog.context().directory / found->name();
  try {
    CheckpointFiles files =
        open_files(*catalog.context().fs, folder, found->entry.manifest.value_or(Manifest{}));
    earlier_ = {folder, {files.data->entries(), std::move(files.index.tensors)}};
    earlier_kind_ = found->metadata()->kind;
  } catch (const Error&) {
    // Ignored: the save then writes every tensor.
  }
}

EarlierSave* Sharing::earlier_for(const Context& context, Kind kind) {
  if (!earlier_) return nullptr;
  if (!earlier_->written.checks.empty() && has_new_damage(context, known_damage_))
    earlier_->written.checks.clear();
  earlier_->is_copied = kind != Kind::minor || earlier_kind_ != Kind::minor;
  return &*earlier_;
}

void Sharing::note_saved(const Context& context, const Path& folder, Kind kind, Written written,
                         Publisher* publisher) {
  if (earlier_) reload_earlier(*earlier_, context, publisher);
  const bool may_match =
      !earlier_ || written.files.size() > 1 || Reuse(earlier_->written, written.tensors).is_worth_a_file();
  earlier_ = {folder, std::move(written), may_match};
  earlier_kind_ = kind;
}

}  // namespace ckpt::internal
