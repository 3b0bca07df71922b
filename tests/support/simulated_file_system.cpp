#include "support/simulated_file_system.hpp"

#include <algorithm>
#include <cerrno>
#include <utility>

using namespace ckpt::internal;

struct SimulatedFileSystem::OpenFile final : WritableFile, ReadableFile {
  OpenFile(SimulatedFileSystem& fs, Path path, std::shared_ptr<Node> node)
      : fs(fs), path(std::move(path)), node(std::move(node)) {}

  std::size_t write_some(ByteSpan bytes) override {
    const std::scoped_lock guard(fs.mutex_);
    const std::size_t size = fs.begin("write", path, true).shorten ? (bytes.size() + 1) / 2 : bytes.size();
    node->content.append(reinterpret_cast<const char*>(bytes.data()), size);
    return size;
  }

  // As on Linux, a sync that follows a failed one reports success and writes nothing.
  void sync() override {
    const std::scoped_lock guard(fs.mutex_);
    if (std::exchange(sync_failed, true)) return;
    if (!fs.begin("sync", path, true).skip) node->synced_size = node->content.size();
    sync_failed = false;
  }

  // As on a bucket mount, a close that fails has lost the data.
  void close() override {
    const std::scoped_lock guard(fs.mutex_);
    try {
      fs.begin("close", path, false);
    } catch (const SystemError&) {
      std::ranges::fill(node->content, '\0');
      throw;
    }
  }

  std::uint64_t size() const override { return node->content.size(); }

  std::size_t read_some(std::uint64_t offset, std::span<std::byte> buffer) override {
    const std::scoped_lock guard(fs.mutex_);
    const std::size_t wanted =
        fs.begin("read", path, false).shorten ? (buffer.size() + 1) / 2 : buffer.size();
    return node->content.copy(reinterpret_cast<char*>(buffer.data()), wanted,
                              std::min<std::size_t>(offset, size()));
  }

  SimulatedFileSystem& fs;
  Path path;
  std::shared_ptr<Node> node;
  bool sync_failed = false;
};

struct SimulatedFileSystem::HeldLock final : FileLock {
  HeldLock(SimulatedFileSystem& fs, std::shared_ptr<Node> node) : fs(fs), node(std::move(node)) {}
  ~HeldLock() override {
    const std::scoped_lock guard(fs.mutex_);
    node->lock_holders = std::max(node->lock_holders - 1, 0);
  }

  SimulatedFileSystem& fs;
  std::shared_ptr<Node> node;
};

SimulatedFileSystem::Operation SimulatedFileSystem::begin(const char* name, const Path& path, bool changes) {
  Operation operation{name, path, changes};
  if (hook) hook(operation);
  return operation;
}

std::shared_ptr<SimulatedFileSystem::Node> SimulatedFileSystem::find(const Path& path) const {
  std::shared_ptr<Node> node = root_;
  for (const Path& part : path.relative_path()) {
    if (part.empty()) continue;  // The path ends in a slash.
    const auto found = node->entries.find(part);
    if (found == node->entries.end()) return nullptr;
    node = found->second;
  }
  return node;
}

std::shared_ptr<SimulatedFileSystem::Node> SimulatedFileSystem::existing(const Path& path) const {
  if (auto node = find(path)) return node;
  throw SystemError(ENOENT, "find", path);
}

void SimulatedFileSystem::change(const Path& directory, const Entries& changes) {
  Node& node = *existing(directory);
  for (const auto& [name, child] : changes) node.entries[name] = child;
  std::erase_if(node.entries, [](const auto& entry) { return !entry.second; });
  node.unsynced_changes.push_back(changes);
}

std::shared_ptr<SimulatedFileSystem::Node> SimulatedFileSystem::add(const Path& path, bool is_directory) {
  if (find(path)) throw SystemError(EEXIST, "create", path);
  auto node = std::make_shared<Node>(Node{.is_directory = is_directory});
  change(path.parent_path(), {{path.filename(), node}});
  return node;
}

std::unique_ptr<WritableFile> SimulatedFileSystem::create(const Path& path) {
  const std::scoped_lock guard(mutex_);
  begin("create", path, true);
  return std::make_unique<OpenFile>(*this, path, add(path, false));
}

std::unique_ptr<ReadableFile> SimulatedFileSystem::open(const Path& path) {
  const std::scoped_lock guard(mutex_);
  begin("open", path, false);
  return std::make_unique<OpenFile>(*this, path, existing(path));
}

std::uint64_t SimulatedFileSystem::append_lines(const Path& path, std::string_view text) {
  const std::scoped_lock guard(mutex_);
  begin("append", path, false);
  return ((find(path) ? find(path) : add(path, false))->content += text).size();
}

void SimulatedFileSystem::rename(const Path& from, const Path& to) {
  const std::scoped_lock guard(mutex_);
  begin("rename", to, true);
  if (moves_between_folders && from.parent_path() != to.parent_path()) {
    const auto source = existing(from.parent_path()), target = existing(to.parent_path());
    target->synced_entries[to.filename()] = target->entries[to.filename()] = existing(from);
    source->entries.erase(from.filename());
    source->synced_entries.erase(from.filename());
    return;
  }
  if (existing(from)->is_directory || from.parent_path() != to.parent_path())
    throw SystemError(EXDEV, "rename", from);
  change(to.parent_path(), {{from.filename(), nullptr}, {to.filename(), find(from)}});
  begin("renamed", to, false);
}

void SimulatedFileSystem::link(const Path& from, const Path& to) {
  const std::scoped_lock guard(mutex_);
  begin("link", to, true);
  if (find(to)) throw SystemError(EEXIST, "link to", from);
  change(to.parent_path(), {{to.filename(), existing(from)}});
  ++existing(to)->links;
}

void SimulatedFileSystem::remove_file(const Path& path) {
  const std::scoped_lock guard(mutex_);
  begin("remove", path, true);
  --existing(path)->links;
  change(path.parent_path(), {{path.filename(), nullptr}});
}

void SimulatedFileSystem::create_directory(const Path& path) {
  const std::scoped_lock guard(mutex_);
  begin("mkdir", path, true);
  add(path, true);
}

void SimulatedFileSystem::remove_directory(const Path& path) {
  const std::scoped_lock guard(mutex_);
  begin("rmdir", path, true);
  if (!existing(path)->entries.empty()) throw SystemError(ENOTEMPTY, "delete", path);
  change(path.parent_path(), {{path.filename(), nullptr}});
}

void SimulatedFileSystem::sync_directory(const Path& path) {
  const std::scoped_lock guard(mutex_);
  if (begin("sync directory", path, true).skip) return;
  Node& node = *existing(path);
  node.synced_entries = node.entries;
  node.unsynced_changes.clear();
}

std::vector<std::string> SimulatedFileSystem::list(const Path& path) {
  const std::scoped_lock guard(mutex_);
  begin("list", path, false);
  std::vector<std::string> names;
  for (const auto& [name, child] : existing(path)->entries) names.push_back(name);
  return names;
}

std::optional<FileStatus> SimulatedFileSystem::status(const Path& path) {
  const std::scoped_lock guard(mutex_);
  begin("status", path, false);
  const auto node = find(path);
  if (!node) return std::nullopt;
  return FileStatus{node->is_directory ? FileType::directory : FileType::regular,
                    node->content.size(),
                    node->links,
                    false,
                    {},
                    reinterpret_cast<std::uintptr_t>(node.get())};
}

std::uint64_t SimulatedFileSystem::free_bytes(const Path& path) {
  const std::scoped_lock guard(mutex_);
  begin("space", path, false);
  return free;
}

std::unique_ptr<FileLock> SimulatedFileSystem::try_lock(const Path& path, LockMode mode, bool create) {
  const std::scoped_lock guard(mutex_);
  begin("lock", path, false);
  const auto node = create && !find(path) ? add(path, false) : existing(path);
  if (node->lock_holders < 0 || (mode == LockMode::exclusive && node->lock_holders > 0)) return nullptr;
  node->lock_holders = mode == LockMode::exclusive ? -1 : node->lock_holders + 1;
  return std::make_unique<HeldLock>(*this, node);
}

std::shared_ptr<SimulatedFileSystem::Node> SimulatedFileSystem::surviving(const Node& node,
                                                                          std::mt19937& random,
                                                                          double survival) {
  const auto survives = [&] { return std::bernoulli_distribution(survival)(random); };
  auto copy = std::make_shared<Node>(Node{node.is_directory, node.content});
  if (node.synced_size < node.content.size() && !survives()) {
    copy->content.resize(node.synced_size + random() % (node.content.size() - node.synced_size));
    if (random() % 2) copy->content.resize(node.content.size(), '\xAA');
  }
  copy->synced_size = copy->content.size();
  Entries entries = node.synced_entries;
  for (const Entries& changes : node.unsynced_changes) {
    if (!survives()) continue;
    for (const auto& [name, child] : changes) entries[name] = child;
  }
  for (const auto& [name, child] : entries) {
    if (child) copy->entries[name] = surviving(*child, random, survival);
  }
  copy->synced_entries = copy->entries;
  return copy;
}

std::unique_ptr<SimulatedFileSystem> SimulatedFileSystem::after_power_cut(std::mt19937& random,
                                                                          double survival) const {
  auto image = std::make_unique<SimulatedFileSystem>();
  image->root_ = surviving(*root_, random, survival);
  return image;
}
