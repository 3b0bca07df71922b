#pragma once

// Python acts on Ctrl-C only when it gets control back, so a wait that may take minutes has to poll for it.
namespace ckpt::internal {

// Sets, for the whole process, the function that throws if the user has interrupted the program.
void set_interrupt_check(void (*check)());

// Calls that function, if there is one and this is the main thread.
void check_interrupt();

}  // namespace ckpt::internal
