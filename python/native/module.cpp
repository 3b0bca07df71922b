#include "api/base.hpp"
#include "api/text.hpp"
#include "bridge.hpp"
#include "health.hpp"
#include "hooks.hpp"
#include "manager.hpp"
#include "single_saves.hpp"
#include "store.hpp"
#include "tree.hpp"
#include "viewer.hpp"

NB_MODULE(_core, module) {
  using namespace ckpt::python;
  nb::set_leak_warnings(false);  // Devices live as long as the process, and would be reported as leaks.
  translate_errors();
  bind_hooks(module);
  bind_tree(module);
  bind_viewer(module);
  bind_manager(module);
  bind_single_saves(module);
  bind_store(module);
  bind_health(module);
  module.def("parse_size", &ckpt::internal::parse_size);
  module.def("limit_instructions", [](std::string_view best) {
    using namespace ckpt::internal;
    limit_instructions(instructions_named(best));
    return instruction_names.at(static_cast<std::size_t>(usable_instructions()));
  });
  module.attr("EXIT_PREEMPTED") = ckpt::exit_preempted;
  module.attr("VERSION") = CKPT_VERSION;
}
