#include <cerrno>
#include <set>
#include <utility>

#include "base/work.hpp"
#include "formats/fail.hpp"
#include "fs/files.hpp"
#include "mirror/remote.hpp"

namespace ckpt::internal {
namespace {

class DirectoryRemote final : public Remote {
 public:
  DirectoryRemote(FileSystem& fs, Path directory) : fs_(fs), top_(std::move(directory)) {}

  Listing list(const std::string& folder) override {
    Listing files;
    const bool was_there = exists();
    for (const std::string& inner : add_files(folder.empty() ? "" : folder + "/", files)) {
      if (folder.empty() && inner != "lost+found") add_files(inner + "/", files);
    }
    // A mount that went away meanwhile has left a listing that lacks files.
    if (!exists() && was_there)
      fail(ErrorCode::io, "can't read {}: it has disappeared; check that its file system is still mounted",
           top_.native());
    return files;
  }

  void put(const Path& local, const std::vector<std::string>& names) override {
    if (!exists()) create_directory_if_missing(fs_, top_, Owner::caller);
    std::uint64_t bytes = 0;
    for (const std::string& name : names) {
      create_folder_for(name);
      const auto source = fs_.open(local / name);
      PendingFile(fs_, top_ / name, [&](const Sink& sink) { pass_on(*source, sink, bytes); }).publish();
    }
  }

  void get(const std::vector<std::string>& names, const Path& local) override {
    std::uint64_t bytes = 0;
    for (const std::string& name : names) {
      const auto source = open_if_there(name);
      if (!source) continue;
      create_directories(fs_, (local / name).parent_path(), Owner::directory);
      remove_file_if_there(fs_, local / name);
      const auto target = fs_.create(local / name);
      pass_on(*source, [&](ByteSpan part) { write_all(*target, part); }, bytes);
      target->close();
    }
  }

  void read(const std::string& name, std::uint64_t offset, std::uint64_t size, const Sink& sink) override {
    const auto file = open_if_there(name);
    if (!file) return;
    stream_file(*file, offset, size, [&](ByteSpan part) {
      ++work_counts().mirror;
      tick_in_turn(0);
      sink(part);
    });
  }

  void copy(const std::string& from, const std::string& to, bool may_link) override {
    const Path target = top_ / to;
    create_folder_for(to);
    try {
      if (may_link) {
        remove_file_if_there(fs_, target);
        fs_.link(top_ / from, target);
        return sync_directory(fs_, target.parent_path());
      }
    } catch (const SystemError&) {
      // Ignored: the file system has no hard links, so the file is copied.
    }
    const auto source = fs_.open(top_ / from);
    std::uint64_t bytes = 0;
    PendingFile(fs_, target, [&](const Sink& sink) { pass_on(*source, sink, bytes); }).publish();
  }

  void remove(const std::vector<std::string>& names) override {
    if (!exists()) return;
    std::set<Path> folders;
    for (const std::string& name : names) {
      remove_file_if_there(fs_, top_ / name);
      folders.insert((top_ / name).parent_path());
    }
    for (const Path& folder : folders) {
      try {
        sync_directory(fs_, folder);
        if (folder != top_ && fs_.list(folder).empty()) fs_.remove_directory(folder);
      } catch (const SystemError& error) {
        if (error.number() != ENOENT && error.number() != ENOTEMPTY) throw;
      }
    }
  }

 private:
  bool exists() const {
    const auto status = fs_.status(top_);
    if (status && status->type == FileType::regular)
      throw SetupError(ErrorCode::invalid_argument,
                       fmt::format("the mirror {} is a file; give a directory or a URL", top_.native()));
    if (status && status->type != FileType::directory)
      fail(ErrorCode::io,
           "can't read {}: it does not lead to a directory; check that its file system is mounted",
           top_.native());
    if (!status && !fs_.status(top_.parent_path())) {
      fail(ErrorCode::io,
           "can't read {}: its parent {} does not exist; mount its file system, or create the parent if this "
           "is a new mirror",
           top_.native(), top_.parent_path().native());
    }
    return status.has_value();
  }

  // No parent is created, because files would then go to the disk below a mount that has just gone away.
  void create_folder_for(const std::string& name) const {
    const Path folder = (top_ / name).parent_path();
    if (folder != top_ && !fs_.status(folder)) create_directory_if_missing(fs_, folder, Owner::directory);
  }

  // Returns the names of the folders.
  std::vector<std::string> add_files(const std::string& prefix, Listing& files) const {
    tick_in_turn(0);
    std::vector<std::string> folders;
    for (const std::string& name : list_if_there(fs_, top_ / prefix)) {
      const auto status = fs_.status(top_ / prefix / name);
      if (status && status->type == FileType::regular)
        files[prefix + name] = {status->size, status->modified};
      if (status && status->type == FileType::directory && !status->is_symlink) folders.push_back(name);
    }
    return folders;
  }

  std::unique_ptr<ReadableFile> open_if_there(const std::string& name) const {
    try {
      return fs_.open(top_ / name);
    } catch (const SystemError& error) {
      if (error.number() != ENOENT) throw;
      exists();
      return nullptr;
    }
  }

  void pass_on(ReadableFile& file, const Sink& sink, std::uint64_t& bytes) const {
    stream_file(file, 0, file.size(), [&](ByteSpan part) {
      sink(part);
      ++work_counts().mirror;
      tick_in_turn(bytes += part.size());
    });
  }

  FileSystem& fs_;
  Path top_;
};

}  // namespace

std::shared_ptr<Remote> directory_remote(FileSystem& fs, Path directory) {
  return std::make_shared<DirectoryRemote>(fs, std::move(directory));
}

}  // namespace ckpt::internal
