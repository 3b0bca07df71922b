#pragma once

#include <optional>

#include "ranks/joint_read.hpp"
#include "save/saver.hpp"
#include "state/restore.hpp"

namespace ckpt::internal {

// Returns the config of the newest checkpoint that can be read. Each rank reads it by itself.
Value read_stored_config(const Context& context, const Team& team, Saver& saver);

// Does one resume, together with the other ranks: it chooses the checkpoint, and restores the tracked state.
class Resumer {
 public:
  // If `options` has no config, it takes the checkpoint's.
  Resumer(const Context& context, Options& options, Team& team, Tracked& tracked, Saver& saver)
      : context_(context), options_(options), team_(team), tracked_(tracked), saver_(saver) {}

  enum class Why : std::uint8_t {
    start,
    rewind,        // It throws if that rewind can't be made.
    after_rewind,  // The trainer has changed the state that a rewind had restored.
  };

  // Returns the checkpoint's metadata, or nothing if the run starts at step 0. That is an error if the
  // tracked state `has_trained`, because nothing could take it back there. With Options::rewind, it first
  // makes the rewind that is on record, if there is one.
  std::optional<Metadata> run(const ResumeOptions& wanted, bool has_trained, Why why);

  // Whether run() has written to the tracked state, also if it then threw.
  bool has_changed_state() const { return has_changed_state_; }

 private:
  std::optional<Metadata> restore_newest(const ResumeOptions& wanted);
  std::optional<std::string> lead(StoreWriter& writer, SearchOptions search, bool needs_all,
                                  const UseCheckpoint& use);
  void rewind_if_due(StoreWriter& writer, Catalog& seen) const;
  void restore_weights(const ResumeOptions& wanted);
  void restore_from(TensorReader& reader, const Metadata& metadata, Selection selection);
  void report(const std::string& id, const Metadata& metadata, const Value& config) const;

  const Context& context_;
  Options& options_;
  Team& team_;
  Tracked& tracked_;
  Saver& saver_;
  Why why_ = Why::start;
  bool has_changed_state_ = false;
};

}  // namespace ckpt::internal
