#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <span>
#include <string_view>
#include <utility>

#include "base/child.hpp"
#include "base/work.hpp"
#include "events/event.hpp"
#include "formats/fail.hpp"
#include "formats/text/escape.hpp"
#include "formats/text/time.hpp"
#include "formats/text/units.hpp"
#include "fs/files.hpp"
#include "mirror/rclone_settings.hpp"
#include "mirror/remote.hpp"

namespace ckpt::internal {
namespace {

using Words = std::vector<std::string>;

constexpr int exit_no_directory = 3;
constexpr int tries_of_rclone = 3;
constexpr std::size_t longest_cause = 400;

// rclone's exit codes differ by version, so a refusal is known by the words of the clouds and their
// libraries.
constexpr std::array<std::string_view, 22> refusals{"status code: 401",
                                                    "status code: 403",
                                                    "statuscode: 401",
                                                    "statuscode: 403",
                                                    "error 401",
                                                    "error 403",
                                                    "response 401",
                                                    "response 403",
                                                    "accessdenied",
                                                    "invalidaccesskeyid",
                                                    "expiredtoken",
                                                    "invalidbucketname",
                                                    "nocredentialproviders",
                                                    "failed to refresh cached credentials",
                                                    "default credentials",
                                                    "invalid_grant",
                                                    "authenticationfailed",
                                                    "authorizationfailure",
                                                    "unable to authenticate",
                                                    "didn't find section",
                                                    "need account+key",
                                                    "account must be set"};

// rclone passes over a file that is missing when it looks for it, but fails with these words if the file is
// deleted between that look and the download.
constexpr std::array<std::string_view, 7> deletions{
    "status code: 404", "statuscode: 404",  "error 404",          "response 404",
    "blobnotfound",     "object not found", "file does not exist"};

bool mentions(const std::string& cause, std::span<const std::string_view> phrases) {
  const std::string text = lowercase(cause);
  return std::ranges::any_of(phrases,
                             [&](std::string_view it) { return text.find(it) != std::string::npos; });
}

// Follows what rclone logs: how many bytes it has moved, and its last complaint.
struct RcloneLog {
  void add(std::string_view text) {
    pending += text;
    for (std::size_t end = 0; (end = pending.find('\n')) != std::string::npos; pending.erase(0, end + 1)) {
      const std::string line = pending.substr(0, end);
      const Json entry = parse_event(line);
      const std::string message = text_in(entry, "msg");
      if (entry.contains("stats")) {
        const auto moved = static_cast<std::uint64_t>(number_in(entry["stats"], "bytes").value_or(0));
        if (std::exchange(bytes, moved) < moved) ++work_counts().mirror;
      } else if (message.empty()) {  // rclone 1.60 logs its final error as plain text, not as JSON.
        const bool has_time = line.size() > 20 && line[4] == '/' && line[19] == ' ';
        cause = has_time ? line.substr(20) : cause + " " + line;
      } else if (!message.starts_with("Config file")) {
        cause = message;
      }
    }
  }

  // The query of a URL is left out, because it may hold a signature.
  std::string one_line() const {
    std::string line;
    bool is_in_url = false, is_in_query = false;
    for (const char character : trim(cause)) {
      const bool is_space = static_cast<unsigned char>(character) <= ' ';
      is_in_url = !is_space && character != '"' && (is_in_url || line.ends_with("://"));
      is_in_query = is_in_url && (is_in_query || character == '?');
      if (!is_in_query && !(is_space && line.ends_with(' '))) line += is_space ? ' ' : character;
    }
    const std::size_t half = longest_cause / 2;
    if (line.size() > longest_cause) line.replace(half, line.size() - longest_cause, " ... ");
    return escape_for_terminal(line);
  }

  std::string pending;
  std::string cause;
  std::uint64_t bytes = 0;
};

class RcloneRemote final : public Remote {
 public:
  explicit RcloneRemote(Address address)
      : address_(std::move(address)),
        environment_(rclone_environment(address_, current_environment())),
        program_(find_program("rclone", environment_)),
        top_(rclone_path(address_)) {
    // The slash tells rclone that this is a folder, which saves it a request.
    if (!top_.ends_with(':') && !top_.ends_with('/')) top_ += '/';
    if (!program_.empty()) return;
    throw SetupError(
        ErrorCode::unsupported,
        fmt::format("{} needs rclone, which is not installed; run `apt install rclone` or `conda "
                    "install -c conda-forge rclone`",
                    address_.text));
  }

  Listing list(const std::string& folder) override {
    const std::string prefix = folder.empty() ? "" : folder + "/";
    std::string text;
    const Words flags{"--recursive",   "--fast-list", "--files-only",
                      "--no-mimetype", "--max-depth", folder.empty() ? "2" : "1"};
    if (!list_into(text, flags, top_ + prefix)) {
      check_parent();
      return {};
    }
    const Json entries = Json::parse(text, nullptr, false);
    if (!entries.is_array())
      fail(ErrorCode::io, "can't list {}: rclone's answer is cut short", address_.text);
    Listing files;
    for (const Json& entry : entries) {
      files[prefix + text_in(entry, "Path")] = {
          static_cast<std::uint64_t>(std::max(0.0, number_in(entry, "Size").value_or(0))),
          parse_loose_timestamp(text_in(entry, "ModTime")).value_or(Timestamp{})};
    }
    return files;
  }

  // If a signal ends rclone, the parts of a multipart upload may stay behind. The next try would not reuse
  // them, so they are freed first.
  void put(const Path& local, const Words& names) override {
    if (names.empty()) return;
    Call call = transfer("write to", {"--copy-links"}, local, top_, names);
    call.after_signal = [&] {
      for (const std::string& name : names) {
        if (name.ends_with(".data") || name.ends_with(".index")) abort_upload(name);
      }
    };
    require(run(call));
  }

  // Every reader checks the files' own checksums, so rclone need not hash them.
  void get(const Words& names, const Path& local) override {
    if (names.empty()) return;
    create_directories(real_file_system(), local, Owner::directory);
    run(transfer("read", {"--ignore-checksum", "--transfers", names.size() > 64 ? "32" : "8"}, top_, local,
                 names));
  }

  void read(const std::string& name, std::uint64_t offset, std::uint64_t size, const Sink& sink) override {
    std::uint64_t done = 0;
    // A further try goes on where the last one ended.
    const auto words = [&] {
      return Words{"cat", "--offset", std::to_string(offset + done), "--count", std::to_string(size - done),
                   "--",  top_ + name};
    };
    run({.action = "read", .words = words, .on_output = [&](std::string_view text) {
           const ByteSpan bytes = bytes_of(text.substr(0, size - done));
           done += bytes.size();
           ++work_counts().mirror;
           sink(bytes);
         }});
  }

  void copy(const std::string& from, const std::string& to, bool /*may_link*/) override {
    Call call{"copy a file in", fixed({"copyto", "--no-check-dest", "--", top_ + from, top_ + to})};
    call.after_signal = [&] { abort_upload(to); };
    require(run(call));
  }

  void remove(const Words& names) override {
    if (names.empty()) return;
    run({"delete from", fixed({"delete", "--files-from-raw", "-", "--no-traverse", "--", top_}),
         lines_of(names)});
    if (address_.kind != Address::Kind::rclone) return;
    // Unlike a bucket, a file server keeps the emptied folders.
    const auto is_marker = [](const std::string& it) { return it.ends_with(".tmp"); };
    if (std::ranges::any_of(names, is_marker))
      try_quietly({"rmdirs", "--leave-root", "--include", "/step-*/**", "--", top_});
  }

  // MinIO finds an upload only by its whole name, and not by its folder.
  void abort_upload(const std::string& name) override {
    const Words words{"backend", "cleanup", "-o", "max-age=0s", "--", top_ + name};
    if (address_.kind == Address::Kind::s3 || address_.kind == Address::Kind::rclone) try_quietly(words);
  }

 private:
  struct Call {
    std::string_view action;
    std::function<Words()> words;  // Asked for each try.
    std::string input{};
    std::function<void(std::string_view)> on_output{};
    bool is_brief = false;  // It moves no data, so an outage should show soon.
    std::function<void()> after_signal = [] {};
  };

  static std::function<Words()> fixed(Words words) {
    return [words = std::move(words)] { return words; };
  }
  static std::string lines_of(const Words& names) { return fmt::format("{}\n", fmt::join(names, "\n")); }

  // Returns false if rclone found no such directory.
  bool run(const Call& call) const {
    for (int attempt = 1;; ++attempt) {
      RcloneLog log;
      Child child{program_,
                  {"--use-json-log", "--ask-password=false", "--use-server-modtime", "--retries", "1"},
                  environment_,
                  call.input,
                  call.on_output};
      for (std::string& word : call.words()) child.arguments.push_back(std::move(word));
      child.environment.emplace("RCLONE_LOW_LEVEL_RETRIES", call.is_brief ? "1" : "3");
      child.environment.emplace("RCLONE_TIMEOUT", call.is_brief ? "20s" : "60s");
      child.on_error_output = [&](std::string_view text) { log.add(text); };
      child.tick = [&] { tick_in_turn(log.bytes); };
      const ExitStatus status = run_child(child).value_or(ExitStatus{log.cause.empty() ? 0 : 1});
      if (status.code == 0 || status.code == exit_no_directory) return status.code == 0;
      // A scheduler may signal every process of the job, and rclone's own handler turns that into an exit
      // code.
      if (status.code > 128 && attempt < tries_of_rclone) {
        call.after_signal();
        continue;
      }
      if (call.action == "read" && mentions(log.cause, deletions) && attempt < tries_of_rclone) continue;
      const std::string message = fmt::format(
          "can't {} {}: {}", call.action, address_.text,
          log.cause.empty() ? fmt::format("rclone ended with status {}", status.code) : log.one_line());
      if (mentions(log.cause, refusals))
        throw SetupError(ErrorCode::io, message + "; check the credentials and the mirror's address");
      throw Error(ErrorCode::io, message);
    }
  }

  void require(bool was_found) const {
    if (!was_found) fail(ErrorCode::io, "can't write to {}: a folder or the bucket has gone", address_.text);
  }

  // For clean-ups that some back ends lack, and that some credentials do not allow.
  void try_quietly(Words words) const {
    try {
      run({"clean up", fixed(std::move(words))});
    } catch (const Error&) {
      // Ignored: no checkpoint depends on it.
    }
  }

  static Call transfer(std::string_view action, Words words, const std::string& from, const std::string& to,
                       const Words& names) {
    words.insert(words.begin(), "copy");
    words.insert(words.end(), {"--files-from-raw", "-", "--no-traverse", "--no-check-dest", "--stats",
                               "200ms", "--stats-log-level", "NOTICE", "--", from, to});
    return {action, fixed(std::move(words)), lines_of(names)};
  }

  bool list_into(std::string& text, Words words, const std::string& path) const {
    words.insert(words.begin(), "lsjson");
    words.insert(words.end(), {"--", path});
    const auto start_anew = [&] {
      text.clear();
      return words;
    };
    return run({"list", start_anew, "", [&](std::string_view part) { text += part; }, true});
  }

  // A bucket lists a missing folder as empty, so there it is the bucket that is missing. On a file server the
  // mirror is empty if the folder above it exists.
  void check_parent() const {
    const bool is_bucket = address_.kind != Address::Kind::rclone;
    const std::size_t slash = top_.rfind('/', top_.size() - 2);
    const std::string parent = top_.substr(0, (slash == std::string::npos ? top_.find(':') : slash) + 1);
    if (std::string ignored; !is_bucket && list_into(ignored, {"--dirs-only"}, parent)) return;
    throw SetupError(ErrorCode::not_found,
                     fmt::format("can't list {}: there is no {} {}", address_.text,
                                 is_bucket ? "bucket" : "bucket or folder",
                                 is_bucket ? address_.path.substr(0, address_.path.find('/')) : parent));
  }

  Address address_;
  Variables environment_;
  Path program_;
  std::string top_;
};

}  // namespace

std::shared_ptr<Remote> rclone_remote(Address address) {
  return std::make_shared<RcloneRemote>(std::move(address));
}

}  // namespace ckpt::internal
