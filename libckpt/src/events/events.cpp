#include "events/events.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <exception>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <sstream>
#include <utility>

#include "base/names.hpp"
#include "ckpt/error.hpp"
#include "events/thinning.hpp"
#include "formats/text/time.hpp"
#include "fs/file_system.hpp"
#include "fs/files.hpp"

namespace ckpt::internal {
namespace {

constexpr std::uint64_t max_read_bytes = std::uint64_t{32} << 20;
constexpr std::size_t bookmark_bytes = 4096;
constexpr std::chrono::seconds thinning_lock_timeout{1};

std::string text_between(ReadableFile& file, std::uint64_t first, std::uint64_t end) {
  std::string text(std::min(end - std::min(first, end), max_read_bytes), '\0');
  text.resize(read_all(file, end - text.size(), std::as_writable_bytes(std::span(text))));
  return text;
}

// Returns the complete lines from `offset` on, and moves `offset` past them. It also reads what was appended
// after the file was opened.
std::string take_lines(ReadableFile& file, std::uint64_t& offset) {
  std::string text = text_between(file, offset, std::max(offset, file.size()) + max_event_bytes);
  text.resize(text.rfind('\n') + 1);
  offset += text.size();
  return text;
}

// The slow part is done without the file's lock, so that appenders wait only while the file is replaced.
void thin_file(FileSystem& fs, const Path& path) {
  const auto before = fs.status(path);
  const auto old = fs.open(path);
  // Another process may have just thinned the file.
  if (!before || old->size() <= max_event_bytes) return;
  std::uint64_t offset = old->size() - std::min(old->size(), max_read_bytes - max_event_bytes);
  if (offset > 0) offset += text_between(*old, offset, offset + bookmark_bytes).find('\n') + 1;
  std::string text = thinned(take_lines(*old, offset));

  const Lock lock = take_lock(fs, path, LockMode::exclusive, false, thinning_lock_timeout);
  const auto is_still_old = [&] {
    const auto now = fs.status(path);
    return now && now->inode == before->inode;
  };
  if (!lock || !is_still_old()) return;
  text += take_lines(*old, offset);
  PendingFile pending(fs, path, text);
  // On a file system without locks, others may have thinned the file or appended to it even now.
  if (!is_still_old()) return;
  pending.publish();
  std::string late;
  try {
    late = take_lines(*old, offset);
  } catch (const SystemError&) {
    // Ignored: some network file systems can't read a file once it has been replaced.
  }
  if (!late.empty()) fs.append_lines(path, late);
}

// The warning is given once in a process, because each ckpt.save() has a Context of its own.
void warn_once(const Context& context, std::string_view consequence, const std::exception& error) noexcept {
  struct Warned {
    std::mutex mutex;
    std::set<std::pair<Path, std::string>> about;
  };
  try {
    // This is never freed, because a static Manager may outlive other statics.
    static auto* const warned = new Warned;
    std::unique_lock guard(warned->mutex);
    if (!warned->about.emplace(context.directory, consequence).second) return;
    guard.unlock();
    context.log.warn("{}; {}, but checkpoints are not affected", error.what(), consequence);
  } catch (...) {
    // Ignored: there is no memory left even for the warning.
  }
}

}  // namespace

// A failure to log an event must not stop a save or training.
void append_events(const Context& context, const std::vector<Json>& events) noexcept {
  std::string_view consequence = "events will be missing from the run's log";
  try {
    std::string text;
    for (const Json& event : events) text.append(dump(event, -1)).append("\n");
    const Path path = context.directory / events_name;
    if (context.fs->append_lines(path, text) <= max_event_bytes) return;
    consequence = "the run's log grows past its limit";
    thin_file(*context.fs, path);
  } catch (const std::exception& error) {
    warn_once(context, consequence, error);
  } catch (...) {
    // Ignored: there is no cause to report.
  }
}

void note_event(const Context& context, std::string_view event, std::string_view id,
                std::string_view detail) noexcept {
  try {
    Json line = new_event(event, context.now());
    if (!id.empty()) line["id"] = id;
    if (const auto step = step_in_name(id)) line["step"] = *step;
    if (!detail.empty()) line["detail"] = detail;
    append_events(context, std::vector<Json>(1, line));
  } catch (...) {
    // Ignored: a failure to log an event must not stop a save or training.
  }
}

EventReader::EventReader(Context context, std::uint64_t backlog) : context_(std::move(context)) {
  try {
    const auto file = context_.fs->open(context_.directory / events_name);
    offset_ = file->size() - std::min(file->size(), backlog);
    last_read_ = text_between(*file, offset_ - std::min(offset_, bookmark_bytes), offset_);
  } catch (const Error&) {
    // Ignored: next() opens the file again, and reports any error other than a missing file.
  }
}

std::string EventReader::unread_text() {
  std::unique_ptr<ReadableFile> file;
  try {
    file = context_.fs->open(context_.directory / events_name);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::not_found) throw;
    return {};
  }
  std::string text = text_between(*file, offset_ - last_read_.size(), file->size());
  std::size_t start = last_read_.size();
  if (!text.starts_with(last_read_)) {
    text = text_between(*file, 0, file->size());
    const std::size_t found = text.rfind(last_read_);
    start = found == std::string::npos ? 0 : found + start;
  }
  // Text after the last newline is still being written, so it is left for the next call.
  const std::size_t end = std::max(start, text.rfind('\n') + 1);
  offset_ = file->size() - (text.size() - end);
  last_read_ = text.substr(end - std::min(end, bookmark_bytes), std::min(end, bookmark_bytes));
  return text.substr(start, end - start);
}

std::vector<Json> EventReader::next() {
  std::vector<std::pair<std::string, Json>> timed;
  std::istringstream lines(unread_text());
  std::string time;
  for (std::string line; std::getline(lines, line);) {
    Json event = parse_event(line);
    if (text_in(event, "event").empty()) continue;
    if (parse_timestamp(text_in(event, "time"))) time = text_in(event, "time");
    timed.emplace_back(time, std::move(event));
  }
  // Step events are written in batches, so they can stand in the file after events that happened later.
  std::ranges::stable_sort(timed, {}, &std::pair<std::string, Json>::first);
  std::vector<Json> events;
  events.reserve(timed.size());
  for (auto& [when, event] : timed) events.push_back(std::move(event));
  return events;
}

}  // namespace ckpt::internal
