#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "store/spikes.hpp"

// Takes a run back to before a divergence, with a window of data that it is to leave out from then on.
namespace ckpt::internal {

// Returns the windows that the next checkpoint gets, and that a trainer leaves out.
Windows live_windows(const Catalog& catalog);

// Returns the windows that a checkpoint's manifest has. The latest checkpoint has those of the live line,
// because a resume from it leaves them out.
Windows windows_of(const Catalog& catalog, const std::string& id);

// Returns the move that makes the run go on from that checkpoint, with the windows of its line.
Move move_to(const Catalog& catalog, std::int64_t sequence, bool undo);

// Adds a rollback, its undo or a rewind. Each of them settles a rewind that was still due.
void add_move(StoreState& state, Move move);

GoodCheckpoint last_good_before(const Catalog& catalog, const Spike& spike);

// Returns the window for a spike of the live line. `known` has positions besides those of the checkpoints.
Window window_for(const Catalog& catalog, const WindowSteps& plan, std::vector<Progress> known);

// Returns the last good checkpoint before the window. If there is none, it returns the first one between the
// window's start and the spike.
GoodCheckpoint checkpoint_before(const Catalog& catalog, const Spike& spike, const Window& window);

// Like before_newest_spike(), with the spike's window.
RollbackTarget before_window_of_newest_spike(const Catalog& catalog);

// Adds the window to a move whose target is `target`, if that is known. Returns the window as it is stored.
Window add_window(Move& move, const Window& window, const Item* target);

// Logs a rewind to `target` that leaves out `window`.
void note_rewind(const Context& context, const std::string& target, const Window& window,
                 const std::string& reason);

// Throws ErrorCode::invalid_state if the rewind that a trainer has put on record is not to be made: it has no
// checkpoint to go to, or has been tried too often.
void check_due_rewind(const Catalog& catalog);

// Makes the rewind that a trainer has put on record, if there is one. The caller is the store's writer. It
// returns whether the state has changed.
bool make_due_rewind(Catalog& catalog);

}  // namespace ckpt::internal
