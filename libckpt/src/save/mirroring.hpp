#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "ckpt/manager.hpp"
#include "mirror/resume.hpp"
#include "mirror/upload_thread.hpp"
#include "save/couriers.hpp"
#include "store/writer.hpp"

namespace ckpt::internal {

// Returns the tick for a download that the other ranks, or the user, are waiting for.
Tick busy_tick(const Team& team);

// One rank's part in mirroring a run. Rank 0 owns the mirror and uploads in the background. If the hosts
// share no disk, a courier on each of the others uploads the files there, and a save is committed only in the
// mirror.
//
// Invariant: a fault of the mirror is thrown only before the first step, or by a wait whose promise depends
// on the mirror. The methods belong to the training thread, except where they say otherwise.
class Mirroring {
 public:
  // Returns null if the options have no mirror. It throws for a fault that waiting will not mend, except in a
  // single save, whose caller holds weights that must reach the disk.
  static std::unique_ptr<Mirroring> open(const Context& context, const Options& options, Team& team,
                                         WriterKind kind);
  Mirroring(const Context& context, const Options& options, Team& team, const Address& address);

  const Link& link() const { return link_; }

  // `couriers` are the ranks that stand for the directories other than rank 0's.
  void set_separate_disks(const std::vector<int>& couriers);
  bool has_separate_disks() const { return has_separate_disks_; }

  // On rank 0. Merges the mirror into the directory and claims it. If the mirror does not answer, it warns
  // and returns null, or throws if the directory has nothing to go on from.
  std::unique_ptr<MirrorResume> connect(StoreWriter& writer);

  // Shows what a resume would choose from, and changes nothing. It treats an outage as connect() does.
  std::unique_ptr<BothPlaces> look_at_both() const;

  // On rank 0, for a trainer that saves without a resume. Returns false if the mirror has checkpoints.
  bool connect_new_run(StoreWriter& writer);

  // For a save without a Manager. It only warns of a fault, and returns whether the save can be uploaded.
  bool connect_single_save(StoreWriter& writer);

  // On every rank, once rank 0 has connected in one of those ways.
  void start_uploads();
  bool has_started() const { return is_started_; }

  // Any thread. note_saved() is called on every rank, with the sequence number of a save that has succeeded.
  void note_saved(std::int64_t sequence);
  void note_change();

  // On the thread of a save with separate disks. Rank 0 chooses which earlier parts go, and its message tells
  // the other ranks, which make the new folder with it.
  Value plan_parts(const Manifest& begun) const;
  void prepare_parts(const std::string& id, const Value& plan) const;

  enum class Wait : std::uint8_t {
    durable,  // Manager::wait(). It needs the mirror only with separate disks.
    stop,
    commit,  // close() begins with this, if the hosts share no disk.
    close,
    end,  // The trainer ends without close(), or a single save returns. It gives up at the first failure.
  };
  // If not all has arrived in time, it warns, or throws where that leaves a save uncommitted.
  void wait(Wait why);

 private:
  void probe() const;
  Uploader& uploader();
  std::shared_ptr<MirrorScan> merge_and_claim(int tries_left = 3);
  void note_outage(StoreWriter& writer, const Error& error);
  void report(const UploadStatus& status) const;
  std::string wait_as_leader(double seconds, bool once);
  std::string wait_as_follower(double seconds, bool once) const;

  const Context& context_;
  Team& team_;
  double timeout_seconds_;
  Mirror mirror_;
  Link link_;
  // Uploads have a connection of their own, because they are cancelled through its tick.
  Mirror upload_mirror_;
  Link upload_link_;
  bool has_separate_disks_ = false;
  bool is_in_outage_ = false;
  bool is_started_ = false;
  bool is_closed_ = false;  // close() has seen everything arrive.
  std::atomic<std::int64_t> sequence_ = 0;
  std::optional<std::pair<std::int64_t, Wait>> gave_up_;  // The last save, when a wait last failed.

  std::optional<Couriers> couriers_;
  std::optional<Uploader> uploader_;
  std::mutex mutex_;  // Guards the replacement of `thread_`.
  std::optional<UploadThread> thread_;
  std::optional<Courier> courier_;
};

}  // namespace ckpt::internal
