#include "health/memory_watch.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <limits>
#include <string_view>
#include <utility>

#include "formats/text/units.hpp"
#include "health/visible_gpus.hpp"

namespace ckpt::internal {
namespace {

constexpr double rediscover_seconds = 1;

// Staging memory keeps the host's use this far under the threshold, so that it can't itself raise an alarm.
constexpr double staging_clearance = 0.10;

// While the host's use is `fast_path_clearance` or more under the threshold, a step reads only this process's
// size. The full reading is taken when that size has grown by a small fraction of the remaining room, and
// often enough to notice what other processes use.
constexpr double fast_path_clearance = 0.25;
constexpr std::uint64_t fast_path_room_divisor = 64;
constexpr double fast_path_seconds = 0.25;

std::uint64_t room_under(double fraction, std::initializer_list<std::optional<MemoryReading>> pools) {
  std::uint64_t room = std::numeric_limits<std::uint64_t>::max();
  for (const auto& pool : pools) {
    if (!pool) continue;
    const double limit = std::max(fraction, 0.0) * static_cast<double>(pool->capacity);
    room = std::min(room, minus(static_cast<std::uint64_t>(limit), pool->peak));
  }
  return room;
}

// The host keeps a margin because the kernel needs some page cache to run at all, and its counters lag.
double host_margin(double capacity) { return std::min(32.0 * (1 << 20), 0.05 * capacity); }

// A device keeps a margin because fragmentation makes an allocation fail before the last byte is used.
double device_margin(double capacity) { return 0.01 * capacity; }

std::string explain(Alarm alarm, const std::string& pool, const MemoryReading& reading) {
  std::string_view what;
  if (alarm == Alarm::trend) what = " and will reach its limit before the next checkpoint";
  if (alarm == Alarm::retries) what = " and its allocator keeps retrying";
  if (alarm == Alarm::fragmentation) what = " and rising into the cached blocks that a step needs";
  if (alarm == Alarm::still_rising) what = " and still rising";
  return fmt::format("{} memory is at {:.1f}% of {}{}", pool, 100 * reading.pressure(),
                     format_size(reading.capacity), what);
}

}  // namespace

MemoryWatch::MemoryWatch(const HealthOptions& options, Log log, Path system_root)
    : options_(options),
      log_(std::move(log)),
      host_probe_(std::move(system_root)),
      ram_{"host", {options, host_margin}},
      cgroup_{"cgroup", {options, host_margin}} {}

std::optional<std::vector<int>> MemoryWatch::watch(const Devices& devices) {
  const std::size_t known = devices_.size();
  for (const auto& device : devices) {
    if (std::ranges::find(devices_, device, &Pool::device) != devices_.end()) continue;
    Pool pool{.name = device->name(),
              .rule = {options_, device_margin},
              .fragmentation = FragmentationRule(options_),
              .device = device};
    if (!options_.enabled) {  // The device is listed anyway, because relieve() needs it.
      devices_.push_back(std::move(pool));
      continue;
    }
    if (const auto cuda_index = device->cuda_index()) {
      if (!gpu_probe_) gpu_probe_ = std::make_shared<GpuProbe>();
      pool.nvml_index = nvml_index_of(*cuda_index, gpu_probe_->uuids());
      if (!pool.nvml_index) {
        log_.warn("heat and ECC errors of {} are not watched: {}", pool.name,
                  gpu_probe_->problem().empty() ? "NVML does not know it" : gpu_probe_->problem());
      }
    }
    // A high peak from before the run says nothing about its steps, and would hide their peaks.
    if (const auto reading = read_device(pool); reading && reading->pressure() > options_.memory_threshold)
      device->reset_peak();
    devices_.push_back(std::move(pool));
  }
  if (devices_.size() == known) return std::nullopt;
  std::vector<int> indices;
  for (const Pool& pool : devices_) {
    if (pool.nvml_index) indices.push_back(*pool.nvml_index);
  }
  return indices;
}

std::optional<MemoryReading> MemoryWatch::read_device(const Pool& pool) const {
  const auto allocator = pool.device->memory();
  std::optional<std::uint64_t> free = allocator ? allocator->free : std::nullopt;
  if (!free) {
    const auto card = pool.nvml_index ? gpu_probe_->memory(*pool.nvml_index) : std::nullopt;
    if (!card) return std::nullopt;
    if (!allocator) return MemoryReading{card->used, card->used, card->total};
    free = minus(card->total, card->used);  // Under WSL, the use can exceed the total.
  }
  if (!allocator || allocator->reserved + *free == 0) return std::nullopt;
  MemoryReading reading{allocator->allocated, std::max(allocator->peak, allocator->allocated),
                        allocator->reserved + *free, allocator->retries};
  if (*free < reading.peak - reading.level) reading.room_in_fragments = allocator->fragments;
  return reading;
}

std::pair<std::optional<MemoryReading>, std::optional<MemoryReading>> MemoryWatch::read_host() {
  const HostReading host = host_probe_.read();
  const std::uint64_t above = host_probe_.peak_above_now();
  const auto pool = [&](std::optional<std::uint64_t> used,
                        std::optional<std::uint64_t> limit) -> std::optional<MemoryReading> {
    if (!used || !limit || *limit == 0) return std::nullopt;
    return MemoryReading{*used, *used + above, *limit};
  };
  return {pool(host.memory_used, host.memory_total), pool(host.cgroup_used, host.cgroup_limit)};
}

std::optional<MemoryAlarm> MemoryWatch::check(const Moment& now, bool already_reduced) {
  if (last_check_ && now.seconds - *last_check_ < options_.memory_interval_seconds) return std::nullopt;
  if (!last_check_ || now.seconds - last_discovery_ >= rediscover_seconds) {
    host_probe_.rediscover();
    last_discovery_ = now.seconds;
  }
  last_check_ = now.seconds;

  std::optional<MemoryAlarm> result;
  const auto judge = [&](Pool& pool, const std::optional<MemoryReading>& reading) {
    if (!reading) {
      if (&pool != &cgroup_ && !std::exchange(pool.unknown, true))
        log_.warn("{} memory is unknown, so it is not watched", pool.name);
      return;
    }
    const Alarm by_fragments = pool.fragmentation ? pool.fragmentation->observe(now, *reading) : Alarm::none;
    Alarm alarm = pool.rule.observe(now, *reading);
    if (alarm == Alarm::none) alarm = by_fragments;
    if (alarm == Alarm::none) {
      if (pool.fragmentation && pool.fragmentation->wants_empty_cache()) pool.device->empty_cache();
      return;
    }
    if (!result) result = {explain(alarm, pool.name, *reading)};
    // A smaller batch on a GPU frees nothing on the host.
    const bool holds_activations = pool.device || devices_.empty();
    if (options_.shrink_micro_batch && holds_activations &&
        pool.shrink.should_shrink(*reading, already_reduced)) {
      result->shrink = true;
    }
  };
  for (Pool& pool : devices_) judge(pool, read_device(pool));
  const auto own_size = host_probe_.own_size();
  if (own_size && *own_size < next_host_read_size_ && now.seconds < next_host_read_seconds_) return result;
  const auto [ram, cgroup] = read_host();
  judge(cgroup_, cgroup);
  judge(ram_, ram);
  const std::uint64_t room = room_under(options_.memory_threshold - fast_path_clearance, {ram, cgroup});
  next_host_read_size_ =
      room > 0 && !is_host_raised() ? own_size.value_or(0) + room / fast_path_room_divisor : 0;
  next_host_read_seconds_ = now.seconds + fast_path_seconds;
  return result;
}

void MemoryWatch::relieve() {
  for (const Pool& pool : devices_) {
    pool.device->empty_cache();
    pool.device->reset_peak();
  }
  host_probe_.reset_peak();
  host_probe_.peak_above_now();
}

double MemoryWatch::step_pressure() {
  std::vector<std::optional<MemoryReading>> readings;
  readings.reserve(devices_.size());
  for (const Pool& pool : devices_) readings.push_back(read_device(pool));
  if (devices_.empty()) {
    const auto [ram, cgroup] = read_host();
    readings = {ram, cgroup};
  }
  double pressure = 0;
  for (const auto& reading : readings) pressure = std::max(pressure, reading ? reading->pressure() : 0);
  return pressure;
}

void MemoryWatch::forget_peaks() {
  host_probe_.reset_kernel_peak();
  relieve();
}

bool MemoryWatch::is_raised() const {
  return is_host_raised() || std::ranges::any_of(devices_, [](const Pool& pool) {
           return pool.rule.is_raised() || (pool.fragmentation && pool.fragmentation->is_raised());
         });
}

std::uint64_t MemoryWatch::spare_host_bytes() {
  if (is_host_raised()) return 0;
  const auto [ram, cgroup] = read_host();
  return room_under(options_.memory_threshold - staging_clearance, {ram, cgroup});
}

}  // namespace ckpt::internal
