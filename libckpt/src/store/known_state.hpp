#pragma once

#include <optional>

#include "events/events.hpp"
#include "store/catalog.hpp"

namespace ckpt::internal {

// A running trainer's own copy of state.json. The file may be removed, damaged or replaced by a backup while
// the trainer runs. `ckpt repair` refuses to work then, so the trainer restores the file itself.
//
// Invariant: the known state only moves forward, and every pin and rollback in the log up to the place of its
// reader has been checked against the catalog.
class KnownState {
 public:
  // The catalog has just passed check_state_is_current(), under the store lock.
  explicit KnownState(const Catalog& catalog);

  // The trainer has just written the catalog's state. That may have replaced a writer that saved nothing.
  void note_written(const Catalog& catalog) { known_ = catalog.stored_state(); }

  // Reloads the catalog's state. If the file is missing, damaged or older, it writes the known state again
  // and warns. Returns whether the file was missing. The caller holds the store lock.
  bool reload(Catalog& catalog);

  // Calls check_state_is_current() again if that may find something new. The caller holds the store lock.
  void check(Catalog& catalog);

 private:
  void note(const Catalog& catalog);  // Takes up the catalog's state, unless that is older.
  void write_again(Catalog& catalog);

  std::optional<StoreState> known_;  // Empty until there has been a file.
  EventReader log_;
  bool needs_check_ = false;
};

}  // namespace ckpt::internal
