#pragma once

#include <functional>
#include <memory>
#include <string>

#include "mirror/link.hpp"
#include "pipeline/tensor_reader.hpp"

namespace ckpt::internal {

// Lets a resume choose among the checkpoints of both places. The directory has been merged with the scan.
class MirrorResume {
 public:
  MirrorResume(const Link& link, std::shared_ptr<MirrorScan> scan)
      : link_(link), scan_(std::move(scan)), both_(link.local, link.mirror, scan_->files()) {}

  Catalog& catalog() { return both_.catalog; }

  // Makes a checkpoint that is only in the mirror a local one, if the disk has room. Without this, its
  // tensors are downloaded as they are read.
  void fetch(const std::string& id);

  // Tries to repair a checkpoint that was found damaged. Returns whether the resume should try it again,
  // because the damaged local files have been replaced or are no longer used.
  bool mend(const std::string& id, const std::string& problem);

 private:
  const Item* whole_in_mirror(const std::string& id) const;

  const Link& link_;
  std::shared_ptr<MirrorScan> scan_;
  BothPlaces both_;
};

// Opens a checkpoint on a rank that has no folder of it. This downloads only what `use` reads and this host
// has not written itself.
void read_from_mirror(const Link& link, const std::string& id, std::size_t workers,
                      const std::function<void(TensorReader&, const Metadata&)>& use);

}  // namespace ckpt::internal
