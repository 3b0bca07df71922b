#pragma once

#include <fmt/format.h>

#include <cstring>

#include "support/toy_trainer.hpp"

// Stand-ins for a GPU's caching allocator and for the kernel's memory counters. Sizes are shares of the
// whole.
namespace simulated_memory {

// What is in memory during one step.
struct Load {
  double level = 0.3;    // The trainer's, between steps.
  double working = 0.3;  // What a step adds to that.
  double others = 0;     // Other processes'.
  double cache = 0;      // The page cache, which gives way.
  double mapped = 0;     // The part of the page cache that the trainer maps during the step.
  double zfs_cache = 0;
  double evaluation = 0;  // On a card: working memory that does not depend on the micro-batch.
};

// The kibibytes in a share of 80 GiB.
inline std::uint64_t kibibytes(double share) {
  return static_cast<std::uint64_t>(std::max(share, 0.0) * (80 << 20));
}
inline std::uint64_t bytes(double share) { return 1024 * kibibytes(share); }

struct Allocator {
  double fragments = 0;   // Only the native allocator with fixed blocks reports any.
  double reserved = 0;    // At the start.
  double graph_pool = 0;  // It is reserved and not allocated, and nothing else can use it.
  double fraction = 1;
  bool is_unified = false;
};

class Card final : public Device {
 public:
  explicit Card(Allocator allocator = {}) : allocator_(allocator), reserved_(allocator.reserved) {}

  // Returns false if memory runs out. Another process gets only what is free when it comes.
  bool run_step(const Load& load) {
    load_ = load;
    load_.others = std::min(load.others, 1 - reserved_);
    const double peak = load.level + std::max(load.working, load.evaluation);
    const double needed = peak + allocator_.graph_pool;
    reserved_ = std::max(reserved_, needed);
    peak_ = std::max(peak_, peak);
    return needed <= std::min(1 - load_.others, allocator_.fraction);
  }

  std::optional<DeviceMemory> memory() override {
    return DeviceMemory{
        .allocated = bytes(load_.level),
        .reserved = bytes(reserved_),
        .peak = bytes(peak_),
        .free = bytes(1 - reserved_ - load_.others - (allocator_.is_unified ? load_.cache : 0)),
        .fragments = bytes(allocator_.fragments),
        .limit = allocator_.fraction < 1 ? std::optional(bytes(allocator_.fraction)) : std::nullopt,
        .shares_host_memory = allocator_.is_unified};
  }
  void reset_peak() override { peak_ = load_.level; }
  void empty_cache() override {
    reserved_ = std::min(reserved_, load_.level + allocator_.graph_pool + allocator_.fragments);
  }
  double reserved() const { return reserved_; }

  std::string name() const override { return "card"; }
  void copy_to_host(void* host, const void* device, std::size_t size) override {
    std::memcpy(host, device, size);
  }
  void copy_to_device(void* device, const void* host, std::size_t size) override {
    std::memcpy(device, host, size);
  }
  void synchronize() override {}

  void track_in(Manager& manager, const std::shared_ptr<Card>& self) {
    manager.track("card", state_of(TensorView{.data = &number_, .device = self}));
  }

 private:
  Allocator allocator_;
  Load load_{.level = 0};
  double reserved_;
  double peak_ = 0;
  float number_ = 0;
};

// Keeps the files of /proc and of a cgroup under `root` up to date.
class Kernel {
 public:
  // With `memory_high`, that is the only limit, in a machine ten times as large. The `ranks` share the load.
  explicit Kernel(fs::path root, bool memory_high = false, int ranks = 1)
      : root_(std::move(root)), has_cgroup_(memory_high), ranks_(ranks) {
    if (has_cgroup_) {
      write_text(root_ / "proc/self/cgroup", "0::/job\n");
      write_text(root_ / "proc/self/mountinfo", "2 1 0:2 / /cg rw - cgroup2 none rw\n");
      write_text(root_ / "cg/job/memory.max", "max\n");
      write_text(root_ / "cg/job/memory.high", fmt::format("{}\n", bytes(1)));
    }
    write_text(root_ / "proc/self/clear_refs", "");
    run_step({.level = 0.01, .working = 0});
  }

  bool run_step(const Load& load) {
    const double used = load.level + load.others;
    const double zfs_cache = std::clamp(1 - used - load.working, 0.0, load.zfs_cache);
    const double cache = std::clamp(1 - used - load.working - zfs_cache, 0.0, load.cache);
    if (fs::file_size(root_ / "proc/self/clear_refs") > 0) {
      fs::resize_file(root_ / "proc/self/clear_refs", 0);
      own_peak_ = 0;
    }
    own_peak_ = std::max(own_peak_, (load.level + load.working) / ranks_ + std::min(load.mapped, cache));
    const double total = has_cgroup_ ? 10 : 1;
    set("proc/meminfo",
        fmt::format("MemTotal: {} kB\nMemFree: {} kB\nMemAvailable: {} kB\n", kibibytes(total),
                    kibibytes(total - used - zfs_cache - cache), kibibytes(total - used - zfs_cache)));
    set("proc/self/status", fmt::format("VmHWM: {} kB\nVmRSS: {} kB\nRssFile: 0 kB\n", kibibytes(own_peak_),
                                        kibibytes(load.level / ranks_)));
    set("proc/self/statm",
        fmt::format("0 {} 0\n", bytes(load.level / ranks_) / static_cast<std::uint64_t>(getpagesize())));
    set("proc/spl/kstat/zfs/arcstats",
        fmt::format("name type data\nc_min    4    0\nsize    4    {}\n", bytes(zfs_cache)));
    if (has_cgroup_) {
      set("cg/job/memory.current", fmt::format("{}\n", bytes(used + cache)));
      set("cg/job/memory.stat", fmt::format("active_file 0\ninactive_file {}\n", bytes(cache)));
    }
    return used + load.working <= 1;
  }

 private:
  // Overwriting is much faster than truncating. The padding covers what a longer text has left.
  void set(const std::string& name, const std::string& text) {
    std::ofstream& file = files_[name];
    if (!file.is_open()) {
      write_text(root_ / name, "");
      file.open(root_ / name);
    }
    file.seekp(0) << text << std::string(40, '\n') << std::flush;
  }

  fs::path root_;
  bool has_cgroup_;
  int ranks_;
  double own_peak_ = 0;
  std::map<std::string, std::ofstream> files_;
};

}  // namespace simulated_memory
