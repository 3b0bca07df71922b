#pragma once

#include <string>

#include "store/state.hpp"

namespace ckpt::internal {

// Keeps writer.json, which tells other processes who writes to the store, and how that writer has ended.
class WriterFile {
 public:
  // Writes nothing yet.
  WriterFile(const Context& context, std::string token, bool has_manager);

  const std::string& token() const { return record_.token; }
  bool is_announced() const { return is_announced_; }

  // Writes the file, which also shows at once whether the file system can rename. A full disk only causes a
  // warning, because it must not stop a resume.
  void announce();

  // Throws ErrorCode::busy if the file has come to name another writer.
  void check_not_taken_over() const;

  // These two change the phase in memory. A writer that has finished stays so.
  void mark_finished() { record_.phase = WriterRecord::Phase::finished; }
  void mark_stopped();

  // Writes the file if this changes it, so that a kill during a requested stop does not count as a crash.
  void note_stop(bool is_asked_to_stop);

  // Leaves the file alone if another writer has taken over, and only logs a failure.
  void write_phase() const noexcept;

 private:
  void write() const;

  const Context& context_;
  WriterRecord record_;
  bool is_announced_ = false;  // The file has named this writer.
};

}  // namespace ckpt::internal
