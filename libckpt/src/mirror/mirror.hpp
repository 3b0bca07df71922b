#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "mirror/records.hpp"
#include "mirror/view.hpp"

namespace ckpt::internal {

// The run that a mirror held at one moment: the state in its owner's claim, with the later Change records
// applied.
class MirrorScan {
 public:
  // `outside` gives the log and the clock.
  MirrorScan(const Context& outside, const Address& address, const std::shared_ptr<Remote>& remote,
             MirrorFiles found);
  MirrorScan(const MirrorScan&) = delete;
  MirrorScan& operator=(const MirrorScan&) = delete;

  const MirrorFiles& files() const { return *files_; }
  const std::shared_ptr<MirrorView>& view() const { return view_; }
  const Context& context() const { return context_; }  // Its directory is the mirror's address.
  const Catalog& catalog() const { return *catalog_; }

  bool is_empty() const { return claim_.state.empty() && !catalog_->has_checkpoints(); }
  std::string owner() const { return newest_owner(files_->listing); }
  bool has_whole_claim() const { return has_whole_claim_; }  // The newest claim can be read.

  // These three are as the owner wrote them, without the Change records. A mirror that a copy tool made has
  // no claim, so there they come from state.json and ckpt.toml.
  const Claim& claim() const { return claim_; }
  const StoreState& owner_state() const { return owner_state_; }
  std::optional<Settings> owner_policy() const;  // Empty if it is missing or not valid.

  // Returns all Change records, including those that the owner has merged.
  const std::vector<Change>& changes() const { return changes_; }
  const std::string& policy_text() const { return policy_text_; }

  // Returns the mirror's copy of a checkpoint, if it is there in full and no damage is on record.
  const Item* whole(const std::string& folder, const Identity& identity) const;

  // Makes the change in this scan only.
  void apply(const Change& change);

 private:
  void read_claim();
  void read_changes();

  std::shared_ptr<const MirrorFiles> files_;
  std::shared_ptr<MirrorView> view_;
  Context context_;
  std::optional<Catalog> catalog_;
  Claim claim_;
  bool has_whole_claim_ = false;
  StoreState owner_state_;
  std::string policy_text_;
  std::vector<Change> changes_;
};

// A connection to a mirror. It remembers the small files that it has seen, so a scan downloads only new ones.
// Several threads may use it at once.
class Mirror {
 public:
  // This does not contact the mirror yet. `outside` gives the local file system, the log and the clock.
  Mirror(const Context& outside, const Address& address);
  Mirror(Context outside, Address address, std::shared_ptr<Remote> remote);

  // Returns a connection with a Remote of its own, and so its own tick.
  Mirror second_connection() const;

  const Address& address() const { return address_; }
  const Context& outside() const { return outside_; }
  Remote& remote() const { return *remote_; }

  // Makes two calls at most, however many checkpoints there are, unless the owner is just replacing its
  // claim.
  std::shared_ptr<MirrorScan> scan() const;

  // Returns a view of both places.
  std::shared_ptr<MirrorView> view_with(const Context& local, MirrorFiles files) const;

  Texts get_texts(const std::vector<std::string>& names) const;
  void put_texts(const Texts& texts) const;

  // Writes the change, with `other_files` that go with it, and makes it in `scan`. Returns its name.
  std::string publish(MirrorScan& scan, Change change, Texts other_files = {}) const;

 private:
  struct Known {
    std::optional<Timestamp> modified;  // Empty for a file that was put from here, until it has been listed.
    std::string text;
  };
  struct Cache {
    std::mutex mutex;
    std::map<std::string, Known> files;
  };

  bool read_small_files(MirrorFiles& files) const;

  Context outside_;
  Address address_;
  std::shared_ptr<Remote> remote_;
  Path temporary_directory_;
  std::shared_ptr<Cache> cache_ = std::make_shared<Cache>();
};

}  // namespace ckpt::internal
