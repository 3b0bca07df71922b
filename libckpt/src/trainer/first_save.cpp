#include "trainer/first_save.hpp"

#include <utility>

#include "trainer/side_faults.hpp"

namespace ckpt::internal {
namespace {

constexpr std::uint64_t least_prepared_bytes = std::uint64_t{8} << 20;

}  // namespace

void FirstSave::note_step(double steps_left) {
  prepare(std::exchange(has_stepped_, true) ? Moment::later_step : Moment::first_step, steps_left);
}

void FirstSave::prepare(Moment moment, double steps_left) {
  Staging* staging = saver_.unused_staging();
  if (!staging) return;
  try {
    const std::uint64_t bytes = moment == Moment::later_step ? 0 : tracked_.bytes_to_stage(team_.size());
    if (bytes >= least_prepared_bytes && bytes <= options_.max_staging_bytes.value_or(bytes)) {
      // Pinned memory is not given back, so only a part of the free memory is used. That is a quarter at the
      // resume, when training has yet to allocate most of its own. Later it is half, so that the guard does
      // not take the rise for a leak.
      const std::uint64_t room = guard_.staging_room().spare_bytes / (moment == Moment::resume ? 4 : 2);
      staging->prepare(bytes, room, tracked_.devices().empty() ? nullptr : tracked_.devices()[0]);
    }
    staging->go_on_preparing(steps_left);
  } catch (const std::exception& error) {
    if (SideFaults::is_interrupt(error)) throw;
  }
}

}  // namespace ckpt::internal
