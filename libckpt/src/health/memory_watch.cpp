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
// It is given back once half of that distance is gone.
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
      ram_{"host", {options, host_margin}, ShrinkRule(options.memory_threshold)},
      cgroup_{"cgroup", {options, host_margin}, ShrinkRule(options.memory_threshold)},
      growth_(options) {}

std::optional<std::vector<int>> MemoryWatch::watch(const Devices& devices) {
  const std::size_t known = devices_.size();
  for (const auto& device : devices) {
    const auto is_same = [&](const Pool& it) { return &it.allocator->device() == device.get(); };
    if (std::ranges::any_of(devices_, is_same)) continue;
    Pool pool{.name = device->name(),
              .rule = {options_, device_margin},
              .shrink = ShrinkRule(options_.memory_threshold),
              .fragmentation = FragmentationRule(options_),
              .allocator = AllocatorProbe(device)};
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

std::optional<MemoryReading> MemoryWatch::read_device(Pool& pool) {
  const auto memory = pool.allocator->device().memory();
  std::optional<std::uint64_t> free = memory ? memory->free : std::nullopt;
  if (memory && memory->shares_host_memory) {
    // The driver counts the page cache as used, although the kernel gives it up for an allocation.
    free = host_probe_.read().memory_available;
    pool.cache_in_ram = minus(memory->reserved, memory->allocated);
  }
  if (!free) {
    const auto card = pool.nvml_index ? gpu_probe_->memory(*pool.nvml_index) : std::nullopt;
    if (!card) return std::nullopt;
    if (!memory) return MemoryReading{card->used, card->used, card->total};
    free = minus(card->total, card->used);  // Under WSL, the use can exceed the total.
  }
  return memory ? pool.allocator->read(*memory, *free) : std::nullopt;
}

std::pair<std::optional<MemoryReading>, std::optional<MemoryReading>> MemoryWatch::read_host() {
  HostReading host = host_probe_.read();
  for (const Pool& device : devices_) {
    if (host.memory_used) host.memory_used = minus(*host.memory_used, device.cache_in_ram);
  }
  // Ranks that train on the CPU all reach their peaks at about the same time.
  const std::uint64_t working = host_probe_.working_memory() * (devices_.empty() ? ranks_on_host_ : 1);
  const auto pool = [&](std::optional<std::uint64_t> used, std::optional<std::uint64_t> limit,
                        std::uint64_t freed) -> std::optional<MemoryReading> {
    if (!used || !limit || *limit == 0) return std::nullopt;
    return MemoryReading{*used, *used + std::min(working, freed), *limit};
  };
  const HostProbe::Freed& freed = host_probe_.freed();
  return {pool(host.memory_used, host.memory_total, freed.in_ram),
          pool(host.cgroup_used, host.cgroup_limit, freed.in_cgroup)};
}

void MemoryWatch::judge(Pool& pool, const Moment& now, const std::optional<MemoryReading>& reading,
                        std::optional<MemoryAlarm>& result) {
  if (!reading) {
    if (&pool != &cgroup_ && !std::exchange(pool.unknown, true))
      log_.warn("{} memory is unknown, so it is not watched", pool.name);
    return;
  }
  const Alarm by_fragments = pool.fragmentation ? pool.fragmentation->observe(now, *reading) : Alarm::none;
  Alarm alarm = pool.rule.observe(now, *reading);
  if (alarm == Alarm::none) alarm = by_fragments;
  // A smaller batch on a GPU frees nothing on the host.
  const bool shrink = (pool.allocator || devices_.empty()) && pool.shrink.observe(*reading, alarm);
  if (alarm == Alarm::none) {
    if (pool.fragmentation && pool.fragmentation->wants_empty_cache()) pool.allocator->device().empty_cache();
    return;
  }
  if (!result) result = {explain(alarm, pool.name, *reading)};
  result->shrink |= shrink && options_.shrink_micro_batch;
}

void MemoryWatch::check_host(const Moment& now, std::optional<MemoryAlarm>& result) {
  const auto own_size = host_probe_.own_size();
  if (own_size && *own_size < next_host_read_size_ && now.seconds < next_host_read_seconds_) return;
  const auto [ram, cgroup] = read_host();
  judge(cgroup_, now, cgroup, result);
  judge(ram_, now, ram, result);
  const std::uint64_t room = room_under(options_.memory_threshold - fast_path_clearance, {ram, cgroup});
  next_host_read_size_ =
      room > 0 && !is_host_raised() ? own_size.value_or(0) + room / fast_path_room_divisor : 0;
  next_host_read_seconds_ = now.seconds + fast_path_seconds;
}

std::optional<MemoryAlarm> MemoryWatch::check(const Moment& now) {
  if (last_check_ && now.seconds - *last_check_ < options_.memory_interval_seconds) return std::nullopt;
  if (!last_check_ || now.seconds - last_discovery_ >= rediscover_seconds) {
    host_probe_.rediscover();
    last_discovery_ = now.seconds;
  }
  last_check_ = now.seconds;

  std::optional<MemoryAlarm> result;
  for (Pool& pool : devices_) judge(pool, now, read_device(pool), result);
  check_host(now, result);
  const auto has_room = [](const Pool& it) { return it.shrink.has_room_to_double(); };
  growth_.observe(now, !result && (devices_.empty() ? has_room(ram_) && has_room(cgroup_)
                                                    : std::ranges::all_of(devices_, has_room)));
  return result;
}

void MemoryWatch::note_new_size(bool has_grown) {
  const auto tell = [&](Pool& pool) {
    pool.rule.forget_working_memory();
    if (has_grown) pool.shrink.note_growth();
  };
  std::ranges::for_each(devices_, tell);
  tell(ram_);
  tell(cgroup_);
  growth_.note_new_size(has_grown);
  // The smaller steps would stay under the kernel's mark, so nothing would show whether they may grow again.
  if (devices_.empty() && !has_grown) host_probe_.reset_kernel_peak();
}

void MemoryWatch::relieve(After after) {
  for (Pool& pool : devices_) {
    if (after != After::alarm || !pool.allocator->has_neighbour()) pool.allocator->device().empty_cache();
    pool.allocator->reset_peak();
  }
  host_probe_.reset_peak();
  host_probe_.working_memory();
}

void MemoryWatch::renew_marks() {
  if (devices_.empty()) forget_peaks();
  for (Pool& pool : devices_) pool.allocator->reset_peak();
}

double MemoryWatch::step_pressure() {
  std::vector<std::optional<MemoryReading>> readings;
  readings.reserve(devices_.size());
  for (Pool& pool : devices_) readings.push_back(read_device(pool));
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
  relieve(After::running_out);
}

bool MemoryWatch::is_raised() const {
  return is_host_raised() || std::ranges::any_of(devices_, [](const Pool& pool) {
           return pool.rule.is_raised() || (pool.fragmentation && pool.fragmentation->is_raised());
         });
}

// All ranks of a host look at the same free memory at the same time, so each takes only its share.
StagingRoom MemoryWatch::staging_room() {
  if (is_host_raised()) return {};
  const auto [ram, cgroup] = read_host();
  const std::uint64_t room = room_under(options_.memory_threshold - staging_clearance, {ram, cgroup});
  return {room / ranks_on_host_,
          room_under(options_.memory_threshold - staging_clearance / 2, {ram, cgroup}) == 0};
}

}  // namespace ckpt::internal
