#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "ckpt/manager.hpp"
#include "ckpt/store.hpp"

namespace ckpt::internal {

// Reaches the private parts of the public classes. Tests use it to build a Manager or a Store on a Context of
// their own.
struct Access {
  template <typename Public, typename... Args>
  static Public make(Args&&... args) {
    return Public(std::forward<Args>(args)...);
  }

  static const Backend& backend_of(const Store& store) { return *store.backend_; }
  static std::shared_ptr<const Backend> shared_backend_of(const Store& store) { return store.backend_; }

  // Tells the next call what has happened to the tracked state. trainer/position.hpp explains the two flags.
  static void note_changes(Manager& manager, bool is_mid_step, bool has_other_weights);

  // Records a fatal out-of-memory error that was caught outside the Manager, so that the restart uses smaller
  // batches.
  static void note_out_of_memory(Manager& manager, const std::string& cause);

  // Says that the trainer is about to end because its user wants that, as after Ctrl-C.
  static void note_requested_end(Manager& manager);

  // See Run::end_hooked_step().
  static void end_hooked_step(Manager& manager, bool may_skip);

  // These three are the parts of after_step(), as trainer/run.hpp describes. end_step() also returns whether
  // a rewind is due. With `again`, the checkpoint of the last rewind is restored once more.
  static std::pair<Advice, bool> end_step(Manager& manager, const Progress& at, const StepInfo& info);
  static void order_rewind(Manager& manager);
  static Progress rewind(Manager& manager, bool again);
  static std::optional<Progress> skipped_from(const Manager& manager);  // See trainer/rewinds.hpp.
  static std::int64_t skipped_steps(const Manager& manager);

  static bool keeps_best(const Manager& manager);  // See Run::keeps_best().

  // Captures the tracked state now, and warns of what a save would have to leave out or refuse.
  static void warn_of_unstorable_state(Manager& manager);
};

}  // namespace ckpt::internal
