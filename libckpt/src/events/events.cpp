#include "events/events.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <memory>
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

std::string text_between(ReadableFile& file, std::uint64_t first, std::uint64_t end) {
  std::string text(std::min(end - std::min(first, end), max_read_bytes), '\0');
  text.resize(read_all(file, end - text.size(), std::as_writable_bytes(std::span(text))));
  return text;
}

void thin_file(FileSystem& fs, const Path& path) {
  const Lock lock = take_lock(fs, path, LockMode::exclusive, false);
  const auto old = fs.open(path);
  // Another process may be thinning the file, or may have just done so.
  if (!lock || old->size() <= max_event_bytes) return;
  replace_file(fs, path, thinned(text_between(*old, 0, old->size())));
  const std::string meanwhile = text_between(*old, old->size(), old->size() + (1 << 20));
  if (!meanwhile.empty()) fs.append_lines(path, meanwhile);
}

}  // namespace

void append_events(const Context& context, const std::vector<Json>& events) noexcept {
  try {
    std::string text;
    for (const Json& event : events) text.append(dump(event, -1)).append("\n");
    const Path path = context.directory / events_name;
    if (context.fs->append_lines(path, text) > max_event_bytes) thin_file(*context.fs, path);
  } catch (...) {
    // Ignored: a failure to log an event must not stop a save or training.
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
