#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "mirror/mirror.hpp"

namespace ckpt::internal {

// This directory may not write to the mirror, and waiting will not change that.
class Refusal : public Error {
 public:
  using Error::Error;
};

// A run's directory and a mirror of it.
struct Link {
  const Context& local;
  const Mirror& mirror;
  // If this is false, the mirror is a second copy, and mirror.json goes on describing the run's own mirror.
  bool is_recorded = true;

  // Returns mirror.json if it is about this mirror.
  std::optional<MirrorRecord> record() const {
    auto found = is_recorded ? read_mirror_record(local) : std::nullopt;
    return found && found->address == mirror.address().text ? found : std::nullopt;
  }

  // The caller holds the store lock.
  void update_record(const std::function<void(MirrorRecord&)>& change) const {
    if (!is_recorded) return;
    update_mirror_record(local, [&](MirrorRecord& record) {
      if (record.address != mirror.address().text) record = {.address = mirror.address().text};
      change(record);
    });
  }
};

// Shows the checkpoints of the directory and of its mirror as one run. The directory's state.json decides
// which of them are on the live line.
class BothPlaces {
 public:
  BothPlaces(const Context& local, const Mirror& mirror, MirrorFiles files)
      : view(mirror.view_with(local, std::move(files))), context(through(local, *view)), catalog(context) {}
  BothPlaces(const BothPlaces&) = delete;
  BothPlaces& operator=(const BothPlaces&) = delete;

  const std::shared_ptr<MirrorView> view;
  const Context context;
  Catalog catalog;

 private:
  static Context through(Context local, FileSystem& view) {
    local.fs = &view;
    return local;
  }
};

}  // namespace ckpt::internal
