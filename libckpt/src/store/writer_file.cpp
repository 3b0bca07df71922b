#include "store/writer_file.hpp"

#include <unistd.h>

#include <exception>
#include <utility>

#include "base/names.hpp"
#include "formats/fail.hpp"
#include "fs/files.hpp"

namespace ckpt::internal {

WriterFile::WriterFile(const Context& context, std::string token)
    : context_(context), record_{std::move(token), context.host, getpid(), context.now()} {}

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

void WriterFile::write_phase() const noexcept {
  try {
    const auto on_disk = read_writer(context_);
    if (!is_announced_ || (on_disk && on_disk->token == record_.token)) write();
  } catch (const std::exception& error) {
    context_.log.write(LogLevel::info, error.what());
  }
}

}  // namespace ckpt::internal
