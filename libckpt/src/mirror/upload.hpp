#pragma once

#include <set>
#include <string>
#include <vector>

#include "mirror/data_file.hpp"
#include "mirror/ownership.hpp"

namespace ckpt::internal {

// The hosts of a job that have disks of their own. Their files are in .parts there.
class OtherHosts {
 public:
  virtual ~OtherHosts() = default;

  // Returns those of the files that any of them has.
  virtual std::set<std::string> find(const std::string& id, const std::vector<FileEntry>& files,
                                     const Tick& tick) = 0;

  // Call these two after find(). Each file is sent by one host that has it. wait() throws if a host failed.
  virtual void start_sending(const std::string& id, const std::vector<DataFile>& files) = 0;
  virtual void wait(const Tick& tick) = 0;
};

// Checks the data files in `top`/`id`, and puts them and `small_files` into the mirror. The check comes
// first, because a file that has gone bad on this disk would look whole in the mirror's listing.
void check_and_put(FileSystem& fs, Remote& remote, const Path& top, const std::string& id,
                   const std::vector<DataFile>& files, const std::vector<std::string>& small_files = {});

// Copies one checkpoint from `top`/`id` to the mirror: a marker first, then the data, and the manifest only
// once a listing has shown every file at its size. It goes on where an earlier try ended. Throws
// ErrorCode::damaged if a file is damaged or on no host, and ErrorCode::invalid_state if the mirror has
// another folder of that name.
void upload(const Link& link, const Ownership& ownership, const MirrorScan& scan, const Path& top,
            const std::string& id, OtherHosts* others);

}  // namespace ckpt::internal
