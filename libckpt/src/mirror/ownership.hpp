#pragma once

#include <memory>
#include <string>

#include "mirror/merge.hpp"

namespace ckpt::internal {

// Makes a directory the only writer of its mirror, and keeps the mirror's state and policy equal to the
// directory's.
//
// Invariant: it claims the mirror only after a merge has shown that the directory's line continues the
// mirror's, and it writes nothing more once it has seen a newer claim.
class Ownership {
 public:
  explicit Ownership(const Link& link);

  // Call one of these two after merge_from_mirror(). keep_last_claim() is for `ckpt sync`, which writes under
  // the directory's last claim instead of making a new one.
  std::shared_ptr<MirrorScan> claim(const MirrorScan& scan, Merge how);
  void keep_last_claim(const MirrorScan& scan) { owner_ = scan.owner(); }
  bool has_last_claim(const MirrorScan& scan) const;

  // Throws a Refusal if the listing shows a newer claim than ours.
  void check(const Listing& listing) const;

  // The mirror has this directory's state, policy and later metrics, and the directory has the mirror's
  // changes.
  struct Reconciled {
    std::shared_ptr<MirrorScan> scan;
    std::unique_ptr<BothPlaces> both{};  // It shows uncommitted parts too.
    bool has_policy = false;  // If not, ckpt.toml is missing or has a fault, and nothing may be deleted.
  };
  Reconciled reconcile();

 private:
  // Returns the files that the mirror lacks, or has in an older version.
  Texts outdated_state(const MirrorScan& scan, const Catalog& local, bool& has_policy) const;
  Texts outdated_metrics(const MirrorScan& scan, const Catalog& both) const;

  const Link& link_;
  std::string directory_token_;  // Begins the token of every claim from this directory.
  std::string owner_;            // Empty until it has claimed.
};

}  // namespace ckpt::internal
