#include "mirror/download.hpp"

#include <algorithm>
#include <cerrno>

#include "base/names.hpp"
#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "mirror/data_file.hpp"
#include "store/locks.hpp"
#include "store/removal.hpp"

namespace ckpt::internal {
namespace {

// Brings one checkpoint from the mirror. Files gather in .downloads, where a later try finds them, so the run
// never shows a folder that is half filled for longer than a few renames take.
class Downloader {
 public:
  Downloader(const Context& local, const Mirror& mirror, const MirrorScan& scan, const Item& item,
             Download how)
      : local_(local),
        fs_(*local.fs),
        mirror_(mirror),
        scan_(scan),
        id_(item.name()),
        manifest_(item.entry.manifest.value_or(Manifest{})),
        how_(how),
        folder_(local.directory / id_),
        scratch_(local.directory / downloads_folder_name / id_) {}

  std::vector<std::string> run() && {
    const auto there = load_entry(local_, id_);
    if (there && there->identity() && *there->identity() != manifest_.identity)
      fail(ErrorCode::invalid_state, "{} is a different checkpoint from the one with that name in the mirror",
           folder_.native());
    create_directories(fs_, scratch_, Owner::directory);
    const Catalog catalog(local_);
    SameFiles same(catalog);
    std::vector<const FileEntry*> wanted;
    for (const FileEntry& file : manifest_.files) {
      if (is_whole_in(folder_, file)) continue;
      brought_.push_back(file.name);
      if (!is_whole_in(scratch_, file) && !link_same(same, file)) wanted.push_back(&file);
    }
    fetch(wanted);
    if (!there || !there->has_recorded_metrics || !there->metrics_problem.empty()) add_text(metrics_name);
    if (!there || !there->manifest) add_text(manifest_name);
    move_into_place();
    return std::move(brought_);
  }

 private:
  const DataFile& data_file(const FileEntry& entry) {
    const Context& remote = scan_.context();
    if (data_.empty()) data_ = read_data_files(*remote.fs, remote.directory / id_, manifest_);
    return *std::ranges::find(data_, entry.name, [](const DataFile& it) { return it.entry.name; });
  }

  bool is_whole_in(const Path& folder, const FileEntry& file) {
    const auto status = fs_.status(folder / file.name);
    if (!status || status->size != file.size) return false;
    const DataFile* data = file.checksum ? nullptr : &data_file(file);
    try {
      if (data) check_file(fs_, folder, *data, mirror_.remote().tick);
      return data || checksum_of(bytes_of(read_file(fs_, folder / file.name, file.size).value_or(""))) ==
                         file.checksum;
    } catch (const Error&) {
      return false;  // A bad sector shows as an I/O error.
    }
  }

  // Takes the file from a local checkpoint that has the same bytes, so that a frozen base model is downloaded
  // only once.
  bool link_same(SameFiles& same, const FileEntry& file) {
    const auto match = !file.checksum && same.may_have(file) ? same.find(data_file(file)) : std::nullopt;
    if (!match || match->item->name() == id_) return false;
    const Path source = local_.directory / match->item->name() / match->name, target = scratch_ / file.name;
    try {
      remove_file_if_there(fs_, target);
      if (may_link(match->item->entry.manifest.value_or(Manifest{}), manifest_)) {
        fs_.link(source, target);
      } else {
        copy_file(fs_, source, target);
      }
    } catch (const Error&) {
      return false;
    }
    return is_whole_in(scratch_, file);
  }

  void fetch(const std::vector<const FileEntry*>& files) {
    std::vector<std::string> names;
    for (const FileEntry* file : files) {
      remove_file_if_there(fs_, scratch_ / file->name);  // It may be a link to another checkpoint's file.
      names.push_back(MirrorFiles::name_in(id_, file->name));
    }
    mirror_.remote().get(names, scratch_.parent_path());
    for (const FileEntry* file : files) {
      if (fs_.status(scratch_ / file->name).value_or(FileStatus{}).size != file->size)
        fail(ErrorCode::io,
             "{} could not be downloaded from {}; its checkpoint may just have been pruned there", file->name,
             mirror_.address().text);
      if (how_ == Download::checked && !is_whole_in(scratch_, *file)) {
        remove_tree(fs_, scratch_);
        fail(ErrorCode::damaged, "{} does not match its checksum in {}", file->name, mirror_.address().text);
      }
    }
  }

  void add_text(std::string_view name) {
    const std::string* text = scan_.files().text(MirrorFiles::name_in(id_, name));
    if (!text) return;
    replace_file(fs_, scratch_ / name, *text);
    brought_.emplace_back(name);
  }

  void move_into_place() {
    for (const std::string& name : brought_) {
      if (how_ == Download::checked) fs_.open(scratch_ / name)->sync();
    }
    const Lock lock = lock_store(local_);
    create_directories(fs_, folder_, Owner::directory);
    for (const std::string& name : fs_.list(folder_)) {
      if (is_marker(name)) remove_file_if_there(fs_, folder_ / name);
    }
    for (const std::string& name : brought_) {
      if (name == manifest_name) sync_directory(fs_, folder_);
      fs_.rename(scratch_ / name, folder_ / name);
    }
    sync_directory(fs_, folder_);
    remove_tree(fs_, scratch_.parent_path());
  }

  const Context& local_;
  FileSystem& fs_;
  const Mirror& mirror_;
  const MirrorScan& scan_;
  std::string id_;
  Manifest manifest_;
  Download how_;
  Path folder_;
  Path scratch_;
  std::vector<DataFile> data_;  // Read only if it is needed.
  std::vector<std::string> brought_;
};

}  // namespace

std::vector<std::string> download(const Context& local, const Mirror& mirror, const MirrorScan& scan,
                                  const Item& item, Download how) {
  return Downloader(local, mirror, scan, item, how).run();
}

}  // namespace ckpt::internal
