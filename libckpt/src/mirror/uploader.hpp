#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "mirror/upload.hpp"

namespace ckpt::internal {

// Brings a mirror up to date with a run's directory, for a trainer or for `ckpt sync`. It works on the
// directory through its locks, as another process would. Only one thread may use it at a time.
//
// Invariant: nothing is uploaded or deleted unless the mirror and the directory were reconciled just before.
class Uploader {
 public:
  // A trainer's uploader also prunes the directory, once it need not keep a checkpoint for the mirror.
  Uploader(const Link& link, bool prunes_directory, OtherHosts* others = nullptr)
      : link_(link), prunes_directory_(prunes_directory), ownership_(link), others_(others) {}

  Ownership& ownership() { return ownership_; }

  // Keeps another trainer or sync from sending the directory too. Returns false if one is doing that.
  bool lock_directory();

  struct Result {
    std::vector<std::string> sent{};
    std::vector<std::string> deleted{};
    std::map<std::string, std::string> unsendable{};  // Why, by id. Trying again will not help.
  };

  // Uploads, prunes the mirror and evicts, until nothing is left to do. A long log is sent only now and then,
  // unless this is the `last` call.
  Result catch_up(bool last);

  // Uploads the checkpoint that a resume will take, if the ranks can read it only from the mirror. That is so
  // if its files are in .parts, or if the hosts share no disk. Returns whether it has sent one.
  bool send_resume_point();

  // The first counts the checkpoints that have been sent in full. The second adds those that still wait.
  std::uint64_t bytes_sent() const { return bytes_sent_; }
  std::uint64_t bytes_in_all() const { return bytes_in_all_; }

 private:
  struct Waiting {
    const Item* item;
    bool is_precious;  // The policy keeps it for longer than its place among the newest.
  };

  // A save in parts that can never be committed.
  struct LostSave {
    std::int64_t sequence;
    std::string id;
    std::string cause;
  };

  std::vector<Waiting> backlog(const Ownership::Reconciled& now, const Result& so_far) const;
  const Item& choose(const std::vector<Waiting>& backlog, const Catalog& both);
  void send(const Ownership::Reconciled& now, const Item& item, Result& result);
  void give_up_on(const Item& item, const Error& error, Result& result);
  void note_sending(const std::string& id) const;
  bool tidy(const Ownership::Reconciled& now, const std::vector<Waiting>& backlog, Result& result);
  void send_other_files(bool last);
  void note_lost_parts(const MirrorScan& scan, Result& result);

  const Link& link_;
  bool prunes_directory_;
  Ownership ownership_;
  OtherHosts* others_;
  bool has_sent_newest_ = false;
  Lock lock_;
  std::optional<LostSave> lost_;   // The last one, until a later save is committed.
  std::set<std::string> checked_;  // Their copies in the mirror are known to be whole.
  std::set<std::string> tried_to_evict_;
  std::map<std::string, std::uint64_t> other_files_;  // The checksum of what was last sent, by name.
  double log_sent_at_ = 0;
  std::uint64_t bytes_sent_ = 0;
  std::uint64_t bytes_in_all_ = 0;
};

}  // namespace ckpt::internal
