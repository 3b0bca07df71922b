#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>

#include "fs/file_system.hpp"

// A file system in memory that knows what has been synced. File contents and directory entries become
// durable separately, and in any order.
class SimulatedFileSystem : public ckpt::internal::FileSystem {
 public:
  using Path = ckpt::internal::Path;

  struct Operation {
    std::string name;
    Path path;
    bool changes;    // anything that a power cut could lose or keep
    bool skip{};     // set by the hook: report success and do nothing
    bool shorten{};  // set by the hook: move only half the bytes
  };

  // Sees each operation before it happens, and may throw.
  std::function<void(Operation&)> hook;

  // What a restart would find. Each unsynced change survives with the given chance; a file that does not
  // is cut short, or has its size and not its content.
  std::unique_ptr<SimulatedFileSystem> after_power_cut(std::mt19937& random, double survival) const;

  std::unique_ptr<ckpt::internal::WritableFile> create(const Path& path) override;
  std::unique_ptr<ckpt::internal::ReadableFile> open(const Path& path) override;
  std::uint64_t append_lines(const Path& path, std::string_view text) override;
  void rename(const Path& from, const Path& to) override;
  void link(const Path& from, const Path& to) override;
  void remove_file(const Path& path) override;
  void create_directory(const Path& path) override;
  void remove_directory(const Path& path) override;
  void sync_directory(const Path& path) override;
  std::vector<std::string> list(const Path& path) override;
  std::optional<ckpt::internal::FileStatus> status(const Path& path) override;
  std::uint64_t free_bytes(const Path& path) override;
  Path read_link(const Path& /*path*/) override { return {}; }  // It has no symbolic links.
  Path resolve(const Path& path) override { return path.lexically_normal(); }
  std::unique_ptr<ckpt::internal::FileLock> try_lock(const Path& path, ckpt::internal::LockMode mode,
                                                     bool create) override;

  bool moves_between_folders = false;  // at once and durably; a store must do without
  std::uint64_t free = std::uint64_t{1} << 40;

 private:
  struct Node;
  struct OpenFile;
  struct HeldLock;
  using Entries = std::map<std::string, std::shared_ptr<Node>>;

  struct Node {
    bool is_directory = false;
    std::string content{};
    std::size_t synced_size = 0;
    Entries entries{};
    Entries synced_entries{};
    std::vector<Entries> unsynced_changes{};  // each is atomic; a null node is a removal
    std::uint64_t links = 1;
    int lock_holders = 0;  // -1 for an exclusive one
  };

  Operation begin(const char* name, const Path& path, bool changes);
  std::shared_ptr<Node> find(const Path& path) const;
  std::shared_ptr<Node> existing(const Path& path) const;
  std::shared_ptr<Node> add(const Path& path, bool is_directory);
  void change(const Path& directory, const Entries& changes);
  static std::shared_ptr<Node> surviving(const Node& node, std::mt19937& random, double survival);

  std::recursive_mutex mutex_;
  std::shared_ptr<Node> root_ = std::make_shared<Node>(Node{.is_directory = true});
};
