#include "options.hpp"

#include <string>

#include "health.hpp"
#include "hooks.hpp"
#include "store.hpp"
#include "tree.hpp"

namespace ckpt::python {

Options to_options(const nb::dict& settings, LogBuffer& log_buffer) {
  Options options{.log = log_buffer.logger()};
  const auto take = [&]<typename T>(const char* name, T& field) {
    if (settings.contains(name) && !nb::try_cast(settings[name], field)) {
      throw Error(ErrorCode::invalid_argument,
                  std::string("the option ") + name + " can't be " + from_str(nb::repr(settings[name])));
    }
  };
  take("every", options.every);
  take("every_epochs", options.every_epochs);
  take("every_seconds", options.every_seconds);
  take("max_overhead", options.max_overhead);
  take("rewind", options.rewind);
  take("micro_batch_size", options.micro_batch_size);
  take("async_", options.async);
  take("overlap", options.overlap);
  take("share_unchanged", options.share_unchanged);
  take("max_staging_bytes", options.max_staging_bytes);
  take("log_every", options.log_every);
  take("readings_every", options.readings_every);
  take("threads", options.threads);
  take("rank_timeout_seconds", options.rank_timeout_seconds);
  take("mirror_timeout_seconds", options.mirror_timeout_seconds);
  if (settings.contains("mirror")) options.mirror = to_path(nb::cast<nb::bytes>(settings["mirror"]));
  options.distributed = settings.contains("ranks");
  if (options.distributed) options.ranks = ranks_of(settings["ranks"]);
  options.retention = to_retention(nb::cast<SettingTexts>(settings["retention"]));
  options.config = to_value(settings["config"]);
  if (settings.contains("health")) options.health = to_health_options(nb::cast<nb::dict>(settings["health"]));
  if (settings.contains("runtime")) options.runtime = runtime_of(settings["runtime"]);
  return options;
}

}  // namespace ckpt::python
