#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/context.hpp"
#include "ckpt/store.hpp"
#include "formats/native/manifest.hpp"
#include "retention/disk_use.hpp"

namespace ckpt::internal {

// What the markers in a folder without a manifest say; see store/removal.hpp.
enum class Marker : std::uint8_t {
  none,
  doubtful,  // It is a save's, but the event log is missing or says that the save was committed.
  saving,
  deleting,
};

// What one folder shows about its checkpoint, without reading tensor data.
struct Entry {
  std::string name;
  std::int64_t step = 0;
  Status status = Status::ok;
  std::string problem{};
  ErrorCode unreadable_code = ErrorCode::io;

  std::optional<Manifest> manifest{};  // Its metrics include those that were recorded after the commit.
  std::optional<Origin> origin{};      // This is read only if there is no readable manifest.
  std::string metrics_problem{};

  std::uint64_t bytes = 0;
  std::uint64_t unshared_bytes = 0;  // Deleting the folder is sure to free this much.
  std::vector<SharedFile> shared{};
  bool is_symlink = false;
  bool has_recorded_metrics = false;
  Timestamp changed{};  // The newest modification time of the folder and our files in it.

  // These two are set only for a folder without a readable manifest.
  bool has_data = false;  // It holds more of our files than the origin and markers.
  Marker marker = Marker::none;

  const Identity* identity() const;
  bool is_committed() const { return status != Status::incomplete; }
};

// Returns nothing if the folder is gone, or is not a checkpoint's.
std::optional<Entry> load_entry(const Context& context, const std::string& name);

// Returns the metrics in the checkpoint's metrics.json, or none if it has no such file.
Metrics read_recorded_metrics(const Context& context, const std::string& name);

}  // namespace ckpt::internal
