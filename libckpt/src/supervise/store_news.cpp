#include "supervise/store_news.hpp"

#include <sstream>

#include "formats/native/sealed_json.hpp"
#include "store/catalog.hpp"
#include "store/names.hpp"

namespace ckpt::internal {
namespace {

constexpr std::uint64_t most_event_bytes = std::uint64_t{1} << 20;

std::string events_after(const Context& context, std::uint64_t offset) {
  try {
    const auto file = context.fs->open(context.directory / events_name);
    const std::uint64_t size = file->size();
    if (offset > size) offset = 0;  // someone has emptied it
    std::string text(std::min(size - offset, most_event_bytes), '\0');
    text.resize(read_all(*file, size - text.size(), std::as_writable_bytes(std::span(text))));
    return text;
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

std::uint64_t end_of_events(const Context& context) {
  return context.fs->status(context.directory / events_name).value_or(FileStatus{}).size;
}

TrainerNews news_since(const Context& context, std::uint64_t offset) {
  TrainerNews news;
  std::istringstream lines(events_after(context, offset));
  for (std::string line; std::getline(lines, line);) {
    const Json json = Json::parse(line, nullptr, false);
    if (!json.is_object() || !json.contains("event")) continue;
    if (json.at("event") == "resumed") news = {};
    news.preempted |= json.at("event") == "preempted";
    news.out_of_memory |= json.at("event") == "out of memory";
  }
  return news;
}

std::optional<CheckpointInfo> last_good_checkpoint(const Context& context) {
  std::optional<CheckpointInfo> last;
  try {
    const Catalog catalog(context);
    for (const Item& item : catalog.items()) {
      if (item.live && item.is_good() && !item.metadata()->first_rank_only) last = catalog.info(item);
    }
  } catch (const Error& error) {
    context.log.warn("{}", error.what());
  }
  return last;
}

}  // namespace ckpt::internal
