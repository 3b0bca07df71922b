#include "api/supervise.hpp"

#include "api/access.hpp"
#include "formats/fail.hpp"
#include "mirror/backend.hpp"
#include "supervise/order_save.hpp"

namespace ckpt::internal {

void save_now(const Store& store, bool major, bool stop, const Logger& log,
              const std::function<void(const std::string& id)>& on_saved) {
  const Context context{store.directory(), Log(log)};
  if (!Access::backend_of(store).keeps_events() || is_mirror(context)) {
    fail(ErrorCode::invalid_argument, "{} is {}; give the directory that the trainer's Manager writes to",
         context.directory.native(), is_mirror(context) ? "a mirror" : "another tool's directory");
  }
  on_saved(order_save(context, major, stop));
  if (stop && !wait_for_trainer_to_end(context))
    context.log.warn("the trainer is still running; its loop must exit when after_step says `stop`");
}

}  // namespace ckpt::internal
