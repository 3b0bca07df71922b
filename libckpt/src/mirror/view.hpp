#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "formats/native/manifest.hpp"
#include "mirror/range_cache.hpp"

namespace ckpt::internal {

using Texts = std::map<std::string, std::string>;  // The contents of small files, by name.

// What one look at a mirror has shown.
struct MirrorFiles {
  Listing listing{};
  Texts texts{};

  bool has(const std::string& name) const { return listing.contains(name); }
  bool has(const std::string& folder, std::string_view name) const { return has(name_in(folder, name)); }
  bool has(const std::string& folder, const FileEntry& file) const;  // It has the right size, too.
  std::vector<std::string> folders() const;
  std::vector<std::string> names_in(const std::string& folder) const;
  const std::string* text(const std::string& name) const;

  static std::string name_in(const std::string& folder, std::string_view name) {
    return folder + "/" + std::string(name);
  }
};

// Shows the checkpoints of a mirror as the folders of `directory`, so that a Catalog and a reader work on
// them as on local ones. Nothing is ever written to the mirror through it.
//
// With a `local` file system it shows both places: a checkpoint that is committed there hides the mirror's,
// and all other paths, state.json among them, are local and can be written. Without one, it has only the
// files at the top that set_file() gives it.
class MirrorView final : public FileSystem {
 public:
  MirrorView(std::shared_ptr<Remote> remote, std::shared_ptr<const MirrorFiles> files, Path directory,
             FileSystem* local = nullptr);

  void set_file(std::string_view name, std::string text) { top_files_[std::string(name)] = std::move(text); }

  // By default, a data file that this host wrote and still has in .parts is read there. Returns whether that
  // was so for any file of the folder.
  bool stop_using_parts(const std::string& folder);

  std::unique_ptr<ReadableFile> open(const Path& path) override;
  std::vector<std::string> list(const Path& path) override;
  std::optional<FileStatus> status(const Path& path) override;
  std::unique_ptr<FileLock> try_lock(const Path& path, LockMode mode, bool create) override;
  bool is_remote(const Path& file) override;
  void expect_reads(const std::vector<FileRange>& ranges) override;

  std::unique_ptr<WritableFile> create(const Path& path) override { return writable(path).create(path); }
  std::uint64_t append_lines(const Path& path, std::string_view text) override {
    return writable(path).append_lines(path, text);
  }
  void rename(const Path& from, const Path& to) override { writable(to).rename(from, to); }
  void link(const Path& from, const Path& to) override { writable(to).link(from, to); }
  void remove_file(const Path& path) override { writable(path).remove_file(path); }
  void create_directory(const Path& path) override { writable(path).create_directory(path); }
  void remove_directory(const Path& path) override { writable(path).remove_directory(path); }
  void sync_directory(const Path& path) override { writable(path).sync_directory(path); }
  std::uint64_t free_bytes(const Path& path) override { return writable(path).free_bytes(path); }
  Path read_link(const Path& path) override { return local_ ? local_->read_link(path) : Path(); }
  Path resolve(const Path& path) override { return local_ ? local_->resolve(path) : path; }

 private:
  class File;

  std::string name_of(const Path& path) const;  // Returns "" for a path that is not below the directory.
  bool is_in_mirror(const std::string& name) const;
  std::optional<Path> part_for(const std::string& name) const;
  FileSystem& writable(const Path& path) const;

  std::shared_ptr<Remote> remote_;
  std::shared_ptr<const MirrorFiles> files_;
  Path directory_;
  FileSystem* local_;
  Texts top_files_;
  std::set<std::string> without_parts_;
  RangeCache ranges_;
};

}  // namespace ckpt::internal
