#include "store/writer_file.hpp"

#include <unistd.h>

#include <cstdlib>
#include <exception>
#include <utility>

#include "base/names.hpp"
#include "base/process_table.hpp"
#include "formats/fail.hpp"
#include "fs/files.hpp"

namespace ckpt::internal {

WriterFile::WriterFile(const Context& context, std::string token, bool has_manager)
    : context_(context),
      record_{.token = std::move(token),
              .host = context.host,
              .pid = getpid(),
              .started = context.now(),
              .pid_namespace = own_pid_namespace(),
              .pid_started = own_start_time(),
              .has_manager = has_manager,
              .is_supervised = std::getenv(attempt_variable) != nullptr} {}

void WriterFile::write() const {
  replace_file(*context_.fs, context_.directory / writer_name, encode_writer(record_));
}

void WriterFile::announce() {
  try {
    write();
    is_announced_ = true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::no_space) throw;
    context_.log.warn("{}", error.what());
  }
}

void WriterFile::check_not_taken_over() const {
  const auto writer = is_announced_ ? read_writer(context_) : std::nullopt;
  if (writer && writer->token != record_.token) {
    fail(ErrorCode::busy, "another trainer (host {}, pid {}) has taken over {}", writer->host.name,
         writer->pid, context_.directory.native());
  }
}

void WriterFile::mark_stopped() {
  if (record_.phase == WriterRecord::Phase::running) record_.phase = WriterRecord::Phase::stopped;
}

void WriterFile::note_stop(bool is_asked_to_stop) {
  if (std::exchange(record_.is_asked_to_stop, is_asked_to_stop) != is_asked_to_stop) write_phase();
}

void WriterFile::write_phase() const noexcept {
  try {
    const auto on_disk = read_writer(context_);
    if (!is_announced_ || (on_disk && on_disk->token == record_.token)) write();
  } catch (const std::exception& error) {
    context_.log.write(LogLevel::info, error.what());
  }
}

}  // namespace ckpt::internal
