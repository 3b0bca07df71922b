#pragma once

#include <string>
#include <string_view>

#include "base/context.hpp"
#include "base/processes.hpp"

// The keeper is a second process that ends the command if `ckpt run` itself is killed. The kernel's own
// signal for a parent's death would reach only a launcher or a shell, and not the trainer below it.
namespace ckpt::internal {

// The program is started again under this name, and then calls run_keeper(). Neither the name nor any
// argument says "ckpt", so that `pkill -f ckpt` leaves the keeper alive.
inline constexpr std::string_view keeper_name = "trainer-keeper";
int run_keeper();

// The supervisor's side. The keeper lives for as long as this object.
class Keeper {
 public:
  // If the keeper can't be started, this only warns.
  Keeper(const Context& context, Processes& processes);
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;
  ~Keeper();

  // The keeper knows the command's processes by these variables. It also needs to be told the command
  // itself, which may have cleared them.
  Variables marks() const;
  void watch(pid_t command) const;

 private:
  std::string mark_ = random_hex();
  Processes& processes_;
  int socket_ = -1;
  pid_t pid_ = 0;
};

}  // namespace ckpt::internal
