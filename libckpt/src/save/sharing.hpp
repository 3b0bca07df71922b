#pragma once

#include <optional>

#include "pipeline/reuse.hpp"
#include "save/publisher.hpp"

namespace ckpt::internal {

// Remembers the minor checkpoint whose files the next minor one may link to. No other kind links or is linked
// to, so one bad sector can't damage every checkpoint.
class Sharing {
 public:
  // Takes the store's newest minor checkpoint, unless this process has saved one already.
  void look_in(const Catalog& catalog);

  // Returns null if there is nothing to link to.
  EarlierSave* earlier() { return earlier_ ? &*earlier_ : nullptr; }

  // Called once `written` is committed. `publisher` is null on every rank but the leader.
  void note_saved(const Context& context, const std::string& id, Written written, Publisher* publisher);

 private:
  std::optional<EarlierSave> earlier_;
};

}  // namespace ckpt::internal
