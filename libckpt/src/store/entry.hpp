#pragma once

#include <optional>
#include <string>

#include "base/context.hpp"
#include "ckpt/store.hpp"
#include "formats/native/manifest.hpp"
#include "retention/disk_use.hpp"

namespace ckpt::internal {

// What a look at one folder shows, without reading tensor data.
struct Entry {
  std::string name;
  std::int64_t step = 0;
  Status status = Status::ok;
  std::string problem{};
  ErrorCode unreadable_code = ErrorCode::io;

  std::optional<Manifest> manifest{};  // its metrics include those recorded later
  std::optional<Origin> origin{};      // read only where there is no manifest to go by
  std::string metrics_problem{};

  std::uint64_t bytes = 0;
  std::uint64_t unshared_bytes = 0;  // what deleting it is sure to free
  std::vector<SharedFile> shared{};
  bool is_symlink = false;
  bool has_data = false;  // of an incomplete one: more of our files than the origin

  const Identity* identity() const;
  bool is_committed() const { return status != Status::incomplete; }
};

// Nothing if it is gone, or is no checkpoint's folder.
std::optional<Entry> load_entry(const Context& context, const std::string& name);

// What metrics.json holds; empty if there is none.
Metrics read_recorded_metrics(const Context& context, const std::string& name);

}  // namespace ckpt::internal
