#pragma once

#include <optional>

#include "pipeline/reuse.hpp"
#include "store/catalog.hpp"

namespace ckpt::internal {

// The minor checkpoint that the next one may share files with. No other kind links or is linked to, so one
// bad sector can't take every checkpoint.
class Sharing {
 public:
  // Null if there is none. With a catalog, a first save looks for one in the store.
  EarlierSave* earlier(const Catalog* catalog);

  // Once `written` is committed. Only the leader has a catalog.
  void note_saved(const Context& context, const std::string& id, Written written, Catalog* catalog);

 private:
  std::optional<EarlierSave> earlier_;
};

}  // namespace ckpt::internal
