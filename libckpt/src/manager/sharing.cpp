#include "manager/sharing.hpp"

#include <algorithm>

#include "pipeline/checkpoint_files.hpp"
#include "store/verify.hpp"

namespace ckpt::internal {
namespace {

std::optional<EarlierSave> newest_minor(const Catalog& catalog) {
  const auto found = std::find_if(catalog.items().rbegin(), catalog.items().rend(), [](const Item& it) {
    return it.live && it.is_sound() && it.is_removable() && it.metadata()->kind == Kind::minor;
  });
  if (found == catalog.items().rend()) return std::nullopt;
  const Path folder = catalog.context().directory / found->name();
  try {
    CheckpointFiles files =
        open_files(*catalog.context().fs, folder, found->entry.manifest.value_or(Manifest{}));
    return EarlierSave{folder, {files.data->entries(), std::move(files.index.tensors)}};
  } catch (const Error&) {
    return std::nullopt;  // then all is written
  }
}

// Retention must count shared bytes once, and must not count on checkpoints with a bad file.
void look_again_at(const EarlierSave& earlier, const Context& context, Catalog* catalog) {
  const std::string name = earlier.folder.filename();
  try {
    if (catalog) catalog->reload({name});
    if (!earlier.is_damaged) return;
    Catalog now(context);
    if (!now.named(name)) return;
    for (const CheckpointInfo& info : verify_with_sharers(now, *now.named(name))) {
      if (info.status == Status::damaged) context.log.warn("{} is damaged: {}", info.id, info.problem);
    }
  } catch (const Error& error) {
    context.log.warn("{}: {}", name, error.what());
  }
}

}  // namespace

EarlierSave* Sharing::earlier(const Catalog* catalog) {
  if (!earlier_ && catalog) earlier_ = newest_minor(*catalog);
  return earlier_ ? &*earlier_ : nullptr;
}

void Sharing::note_saved(const Context& context, const std::string& id, Written written, Catalog* catalog) {
  if (earlier_) look_again_at(*earlier_, context, catalog);
  const bool may_match =
      !earlier_ || written.files.size() > 1 || Reuse(earlier_->written, written.tensors).is_worth_a_file();
  earlier_ = {context.directory / id, std::move(written), may_match};
}

}  // namespace ckpt::internal
