#include "store/heartbeat.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>

#include "base/names.hpp"
#include "formats/native/sealed_json.hpp"

namespace ckpt::internal {
namespace {

constexpr std::string_view heartbeat_format = "libckpt heartbeat";
constexpr std::string_view order_format = "libckpt save order";
constexpr std::string_view answer_format = "libckpt save answer";
constexpr std::string_view order_prefix = "order-";
constexpr std::string_view answer_prefix = "answer-";
constexpr std::string_view ending = ".json";
constexpr std::uint64_t most_bytes = 64 << 10;

// A command that waits for an answer must be able to read it after the trainer has ended.
constexpr std::chrono::minutes answer_lifetime{10};

Path trainer_folder(const Context& context) { return context.directory / trainer_folder_name; }

// The other ranks have a folder of their own, so that rank 0 lists few files when it polls for orders in a
// large job.
Path ranks_folder(const Context& context) { return trainer_folder(context) / "ranks"; }

Path heartbeat_path(const Context& context, std::int64_t rank) {
  return rank == 0 ? trainer_folder(context) / "heartbeat.json"
                   : ranks_folder(context) / fmt::format("{}.json", rank);
}

Path message_path(const Context& context, std::string_view prefix, const std::string& name) {
  return trainer_folder(context) / fmt::format("{}{}{}", prefix, name, ending);
}

void write_atomically(const Context& context, const Path& path, const std::string& text) {
  FileSystem& fs = *context.fs;
  const Path temporary = fmt::format("{}.{}.tmp", path.native(), random_hex());
  const auto file = fs.create(temporary);
  try {
    // Whoever may read the run's writer.json may read these too, whatever the umask of their writer is.
    file->copy_access_from(context.directory / writer_name);
    write_all(*file, bytes_of(text));
    file->close();
    fs.rename(temporary, path);
  } catch (const Error&) {
    remove_file_if_there(fs, temporary);
    throw;
  }
}

template <typename Read>
auto read_sealed(FileSystem& fs, const Path& path, std::string_view format, Read read) {
  std::optional<decltype(read(Json()))> result;
  try {
    if (const auto text = read_file(fs, path, most_bytes))
      unseal(*text, format, [&](const Json& json) { result = read(json); });
  } catch (const Error&) {
    // Ignored: the reader looks again in a moment.
  }
  return result;
}

std::optional<Heartbeat> heartbeat_at(FileSystem& fs, const Path& path) {
  return read_sealed(fs, path, heartbeat_format, [](const Json& json) {
    const auto count = [&](const char* name) { return count_from_json(json.at(name)); };
    return Heartbeat{
        json.at("token"),
        {json.at("host"), json.at("boot")},
        count("pid"),
        count("rank"),
        count("beat"),
        count("step"),
        json.at("stepped"),
        json.at("busy"),
        count("work"),
        count("saves"),
        json.contains("idle_ms") ? std::min<std::int64_t>(count("idle_ms"), std::int64_t{1} << 40) : 0};
  });
}

std::vector<std::string> names_in(FileSystem& fs, const Path& folder) {
  try {
    return list_if_there(fs, folder);
  } catch (const Error&) {
    return {};
  }
}

template <typename Action>
void ignoring_errors(const Action& action) noexcept {
  try {
    action();
  } catch (...) {
    // Ignored: what stays behind is small, and the next trainer removes it.
  }
}

}  // namespace

void write_heartbeat(const Context& context, const Heartbeat& it) {
  const std::string text = seal(heartbeat_format, {{"token", it.token},
                                                   {"host", it.host.name},
                                                   {"boot", it.host.boot},
                                                   {"pid", it.pid},
                                                   {"rank", it.rank},
                                                   {"beat", it.beat},
                                                   {"step", it.step},
                                                   {"stepped", it.has_stepped},
                                                   {"busy", it.is_busy},
                                                   {"work", it.work},
                                                   {"saves", it.saves},
                                                   {"idle_ms", it.idle_milliseconds}});
  const Path path = heartbeat_path(context, it.rank);
  if (!context.fs->status(path.parent_path())) {
    create_directory_if_missing(*context.fs, trainer_folder(context), Owner::directory);
    create_directory_if_missing(*context.fs, path.parent_path(), Owner::directory);
  }
  write_atomically(context, path, text);
}

std::optional<Heartbeat> read_heartbeat(const Context& context) {
  return heartbeat_at(*context.fs, heartbeat_path(context, 0));
}

std::vector<Heartbeat> read_heartbeats(const Context& context) {
  std::vector<Heartbeat> all;
  if (auto own = read_heartbeat(context)) all.push_back(std::move(*own));
  for (const std::string& name : names_in(*context.fs, ranks_folder(context))) {
    auto other =
        name.ends_with(ending) ? heartbeat_at(*context.fs, ranks_folder(context) / name) : std::nullopt;
    if (other) all.push_back(std::move(*other));
  }
  std::ranges::sort(all, {}, &Heartbeat::rank);
  return all;
}

std::optional<Timestamp> heartbeat_time(const Context& context) {
  const auto status = try_status(*context.fs, heartbeat_path(context, 0));
  return status ? std::optional(status->modified) : std::nullopt;
}

void clear_heartbeat(const Context& context, std::int64_t rank) noexcept {
  FileSystem& fs = *context.fs;
  ignoring_errors([&] { remove_file_if_there(fs, heartbeat_path(context, rank)); });
  ignoring_errors([&] {
    rank == 0 ? remove_tree(fs, ranks_folder(context)) : fs.remove_directory(ranks_folder(context));
  });
  ignoring_errors([&] {
    for (const std::string& name :
         rank == 0 ? names_in(fs, trainer_folder(context)) : std::vector<std::string>()) {
      const auto status = fs.status(trainer_folder(context) / name);
      const bool is_awaited =
          name.starts_with(answer_prefix) && status && context.now() - status->modified < answer_lifetime;
      if (!is_awaited) remove_file_if_there(fs, trainer_folder(context) / name);
    }
    fs.remove_directory(trainer_folder(context));
  });
}

Timestamp write_order(const Context& context, const SaveOrder& order) {
  const Path path = message_path(context, order_prefix, order.name);
  write_atomically(
      context, path,
      seal(order_format, {{"token", order.token}, {"major", order.major}, {"stop", order.stop}}));
  return try_status(*context.fs, path).value_or(FileStatus{}).modified;
}

std::vector<SaveOrder> read_orders(const Context& context) {
  std::vector<SaveOrder> orders;
  for (const std::string& file : names_in(*context.fs, trainer_folder(context))) {
    if (!file.starts_with(order_prefix) || !file.ends_with(ending)) continue;
    const std::string name =
        file.substr(order_prefix.size(), file.size() - order_prefix.size() - ending.size());
    const auto order =
        read_sealed(*context.fs, trainer_folder(context) / file, order_format, [&](const Json& json) {
          return SaveOrder{name, json.at("token"), json.at("major"), json.at("stop")};
        });
    if (order) orders.push_back(*order);
  }
  return orders;
}

void write_answer(const Context& context, const std::string& name, const SaveAnswer& answer) {
  write_atomically(context, message_path(context, answer_prefix, name),
                   seal(answer_format, {{"id", answer.id}, {"error", answer.error}}));
}

// The folder is listed first, because a network mount may cache a failed lookup, and would then hide the
// answer when it comes.
std::optional<SaveAnswer> read_answer(const Context& context, const std::string& name) {
  const Path path = message_path(context, answer_prefix, name);
  if (std::ranges::count(names_in(*context.fs, trainer_folder(context)), path.filename().native()) == 0)
    return std::nullopt;
  return read_sealed(*context.fs, path, answer_format,
                     [](const Json& json) { return SaveAnswer{json.at("id"), json.at("error")}; });
}

void clear_order(const Context& context, const std::string& name) noexcept {
  ignoring_errors([&] {
    for (const std::string_view prefix : {order_prefix, answer_prefix})
      remove_file_if_there(*context.fs, message_path(context, prefix, name));
    context.fs->remove_directory(trainer_folder(context));  // This fails while the trainer runs.
  });
}

}  // namespace ckpt::internal
