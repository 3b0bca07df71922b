#pragma once

#include <map>
#include <optional>
#include <string>

#include "pipeline/reuse.hpp"
#include "save/publisher.hpp"

namespace ckpt::internal {

// Remembers the minor checkpoint whose files the next minor one may link to. No other kind links or is linked
// to, so one bad sector can't damage every checkpoint. In a mirrored run the other kinds copy those files
// instead, because a file with the same bytes need not be uploaded again.
class Sharing {
 public:
  explicit Sharing(bool is_mirrored) : is_mirrored_(is_mirrored) {}

  bool takes_part(Kind kind) const { return is_mirrored_ || kind == Kind::minor; }

  // Takes the store's newest such checkpoint, unless this process has saved one already.
  void look_in(const Catalog& catalog);

  // Returns null if there is nothing to link to. If `ckpt verify` has found new damage in the store, the
  // files will be read back again.
  EarlierSave* earlier_for(const Context& context, Kind kind);

  // Called once `written` is committed. `publisher` is null on every rank but the leader.
  void note_saved(const Context& context, const Path& folder, Kind kind, Written written,
                  Publisher* publisher);

 private:
  bool is_mirrored_;
  Kind earlier_kind_ = Kind::minor;
  std::optional<EarlierSave> earlier_;
  std::map<std::int64_t, std::string> known_damage_;
};

}  // namespace ckpt::internal
