#include "mirror/view.hpp"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/names.hpp"
#include "formats/fail.hpp"
#include "fs/files.hpp"
#include "fs/paths.hpp"

namespace ckpt::internal {
namespace {

class TextFile final : public ReadableFile {
 public:
  explicit TextFile(std::string text) : text_(std::move(text)) {}
  std::uint64_t size() const override { return text_.size(); }

  std::size_t read_some(std::uint64_t offset, std::span<std::byte> buffer) override {
    const ByteSpan bytes = bytes_of(std::string_view(text_).substr(std::min(offset, size()), buffer.size()));
    std::ranges::copy(bytes, buffer.begin());
    return bytes.size();
  }

 private:
  std::string text_;
};

std::string folder_of(const std::string& name) { return name.substr(0, name.find('/')); }

}  // namespace

bool MirrorFiles::has(const std::string& folder, const FileEntry& file) const {
  const auto found = listing.find(name_in(folder, file.name));
  return found != listing.end() && found->second.size == file.size;
}

std::vector<std::string> MirrorFiles::folders() const {
  std::vector<std::string> names;
  for (const auto& [name, file] : listing) {
    std::string folder = folder_of(name);
    if (folder != name && !folder.starts_with('.') && (names.empty() || names.back() != folder))
      names.push_back(std::move(folder));
  }
  return names;
}

std::vector<std::string> MirrorFiles::names_in(const std::string& folder) const {
  const std::string prefix = name_in(folder, "");
  std::vector<std::string> names;
  for (auto it = listing.lower_bound(prefix); it != listing.end() && it->first.starts_with(prefix); ++it)
    names.push_back(it->first.substr(prefix.size()));
  return names;
}

const std::string* MirrorFiles::text(const std::string& name) const {
  const auto found = texts.find(name);
  return found == texts.end() ? nullptr : &found->second;
}

class MirrorView::File final : public ReadableFile {
 public:
  File(MirrorView& view, std::string name, std::uint64_t size)
      : view_(view), name_(std::move(name)), size_(size) {}
  std::uint64_t size() const override { return size_; }

  std::size_t read_some(std::uint64_t offset, std::span<std::byte> buffer) override {
    if (offset >= size_) return 0;
    const std::size_t count =
        view_.ranges_.read(name_, offset, buffer.first(std::min(buffer.size(), size_ - offset)));
    if (count == 0) explain_short_read();
    return count;
  }

 private:
  // No lock keeps a mirror's checkpoint from being pruned while it is read, and rclone reports no missing
  // file. Only a listing tells damage from that, and from a download that was cut short.
  void explain_short_read() const {
    const std::string folder = folder_of(name_);
    const MirrorFiles now{view_.remote_->list(folder)};
    if (!now.has(folder, manifest_name))
      fail(ErrorCode::not_found, "it has just been deleted from the mirror");
    if (now.has(name_) && now.listing.at(name_).size == size_)
      fail(ErrorCode::io, "the download of {} was cut short", name_);
  }

  MirrorView& view_;
  std::string name_;
  std::uint64_t size_;
};

MirrorView::MirrorView(std::shared_ptr<Remote> remote, std::shared_ptr<const MirrorFiles> files,
                       Path directory, FileSystem* local)
    : remote_(std::move(remote)),
      files_(std::move(files)),
      directory_(std::move(directory)),
      local_(local),
      ranges_(remote_) {}

std::string MirrorView::name_of(const Path& path) const {
  const std::string top = directory_ / "";
  return path.native().starts_with(top) ? path.native().substr(top.size()) : "";
}

bool MirrorView::is_in_mirror(const std::string& name) const {
  const std::string folder = folder_of(name);
  if (folder.empty() || folder.starts_with('.')) return false;
  if (!local_) return !files_->names_in(folder).empty();
  return files_->has(folder, manifest_name) && !local_->status(directory_ / folder / manifest_name);
}

std::optional<Path> MirrorView::part_for(const std::string& name) const {
  if (!local_ || !files_->has(name) || without_parts_.contains(folder_of(name))) return std::nullopt;
  const Path part = directory_ / parts_folder_name / name;
  const auto status = try_status(*local_, part);
  return status && status->size == files_->listing.at(name).size ? std::optional(part) : std::nullopt;
}

bool MirrorView::stop_using_parts(const std::string& folder) {
  const auto is_part = [&](const std::string& it) {
    return part_for(MirrorFiles::name_in(folder, it)).has_value();
  };
  const bool has_used = std::ranges::any_of(files_->names_in(folder), is_part);
  without_parts_.insert(folder);
  return has_used;
}

FileSystem& MirrorView::writable(const Path& path) const {
  if (!local_ || is_in_mirror(name_of(path))) throw SystemError(EROFS, "write", path);
  return *local_;
}

std::unique_ptr<ReadableFile> MirrorView::open(const Path& path) {
  const std::string name = name_of(path);
  if (!is_in_mirror(name)) {
    if (local_) return local_->open(path);
    if (top_files_.contains(name)) return std::make_unique<TextFile>(top_files_.at(name));
  } else if (const std::string* text = files_->text(name)) {
    return std::make_unique<TextFile>(*text);
  } else if (const auto part = part_for(name)) {
    return local_->open(*part);
  } else if (files_->has(name)) {
    return std::make_unique<File>(*this, name, files_->listing.at(name).size);
  }
  throw SystemError(ENOENT, "open", path);
}

std::vector<std::string> MirrorView::list(const Path& path) {
  if (is_in_mirror(name_of(path))) return files_->names_in(name_of(path));
  if (path != directory_) {
    if (!local_) throw SystemError(ENOENT, "list", path);
    return local_->list(path);
  }
  std::set<std::string> names;
  for (std::string& name : local_ ? list_if_there(*local_, path) : std::vector<std::string>())
    names.insert(std::move(name));
  for (std::string& folder : files_->folders()) {
    if (is_in_mirror(folder)) names.insert(std::move(folder));
  }
  return {names.begin(), names.end()};
}

std::optional<FileStatus> MirrorView::status(const Path& path) {
  const std::string name = name_of(path);
  if (!is_in_mirror(name)) {
    if (local_) return local_->status(path);
    if (path == directory_) return FileStatus{FileType::directory};
    return top_files_.contains(name) ? std::optional(FileStatus{.size = top_files_.at(name).size()})
                                     : std::nullopt;
  }
  if (name == folder_of(name)) return FileStatus{FileType::directory};
  const auto found = files_->listing.find(name);
  if (found == files_->listing.end()) return std::nullopt;
  return FileStatus{.size = found->second.size, .modified = found->second.modified};
}

std::unique_ptr<FileLock> MirrorView::try_lock(const Path& path, LockMode mode, bool create) {
  if (!local_ || is_in_mirror(name_of(path))) return std::make_unique<FileLock>();
  return local_->try_lock(path, mode, create);
}

bool MirrorView::is_remote(const Path& file) {
  const std::string name = name_of(file);
  return is_in_mirror(name) && !files_->text(name) && !part_for(name);
}

void MirrorView::expect_reads(const std::vector<FileRange>& ranges) {
  std::map<Path, bool> is_download;
  for (const FileRange& range : ranges) {
    if (!is_download.contains(range.path)) is_download[range.path] = is_remote(range.path);
    if (is_download[range.path]) ranges_.expect({name_of(range.path), range.offset, range.size});
  }
}

}  // namespace ckpt::internal
