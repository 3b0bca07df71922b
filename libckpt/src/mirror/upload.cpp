#include "mirror/upload.hpp"

#include <algorithm>

#include "base/names.hpp"
#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "mirror/removal.hpp"
#include "pipeline/data_files.hpp"
#include "store/removal.hpp"

namespace ckpt::internal {
namespace {

class Upload {
 public:
  Upload(const Link& link, const MirrorScan& scan, const Path& top, const std::string& id)
      : link_(link), fs_(*link.local.fs), remote_(link.mirror.remote()), scan_(scan), top_(top), id_(id) {
    const auto text = read_file(fs_, top / id / manifest_name, limits::json_bytes);
    if (!text) fail(ErrorCode::not_found, "it has just been deleted");
    manifest_text_ = *text;
    manifest_ = parse_manifest(manifest_text_);
    marker_ = upload_marker(id, manifest_.identity);
    there_ = scan.catalog().named(id);
  }

  void run(const Ownership& ownership, OtherHosts* others) {
    check_origin();
    std::vector<DataFile> own, foreign;
    std::vector<std::pair<DataFile, SameFiles::Match>> copies;
    SameFiles same(scan_.catalog());
    for (DataFile& file : read_data_files(fs_, top_ / id_, manifest_)) {
      if (is_resumed() && scan_.files().has(id_, file.entry)) continue;
      // Damage in the mirror may have come from the very file that would be copied again.
      const auto match = is_mending() ? std::nullopt : same.find(file);
      if (match) {
        copies.emplace_back(std::move(file), *match);
      } else {
        (is_here(file) ? own : foreign).push_back(std::move(file));
      }
    }
    find_on_other_hosts(foreign, others);

    abort_uploads(link_.mirror, scan_.files(), id_);
    Texts first{{marker_, manifest_text_}};
    if (auto metrics = read_file(fs_, top_ / id_ / metrics_name, limits::json_bytes))
      first[MirrorFiles::name_in(id_, metrics_name)] = std::move(*metrics);
    link_.mirror.put_texts(first);
    if (!foreign.empty()) others->start_sending(id_, foreign);
    std::exception_ptr failure;
    try {
      for (auto& [file, match] : copies) {
        if (!copy_on_server(file, match)) own.push_back(std::move(file));
      }
      check_and_put(fs_, remote_, top_, id_, own, small_files());
    } catch (const Error&) {
      failure = std::current_exception();  // The other hosts must have stopped before the folder is cleared.
    }
    if (!foreign.empty()) others->wait(remote_.tick);
    if (failure) std::rethrow_exception(failure);
    commit(ownership);
  }

 private:
  bool is_mending() const { return scan_.files().has(id_, manifest_name); }
  bool is_resumed() const { return scan_.files().has(marker_) && !is_mending(); }
  bool is_here(const DataFile& file) const { return fs_.status(top_ / id_ / file.entry.name).has_value(); }

  void check_origin() const {
    const Identity* identity = there_ ? there_->entry.identity() : nullptr;
    // No other checkpoint can have a name with the suffix of a start.
    const bool has_suffix = id_.size() > folder_name(manifest_.metadata.at.step, 1).size() + suffix_digits;
    const bool is_ours =
        identity ? *identity == manifest_.identity
                 : has_suffix || scan_.files().has(marker_) || scan_.files().names_in(id_).empty();
    if (!is_ours) fail(ErrorCode::invalid_state, "the mirror has another checkpoint of that name");
  }

  std::vector<std::string> small_files() const {
    std::vector<std::string> names;
    for (const FileEntry& file : manifest_.files) {
      if (file.checksum) names.push_back(file.name);
    }
    return names;
  }

  void find_on_other_hosts(const std::vector<DataFile>& files, OtherHosts* others) const {
    std::vector<FileEntry> entries;
    entries.reserve(files.size());
    for (const DataFile& file : files) entries.push_back(file.entry);
    const auto found =
        others && !files.empty() ? others->find(id_, entries, remote_.tick) : std::set<std::string>();
    for (const FileEntry& entry : entries) {
      if (!found.contains(entry.name))
        fail(ErrorCode::damaged, "{} is {}", entry.name, others ? "on none of the job's hosts" : "missing");
    }
  }

  // Returns false if the file has to be sent after all, as when the credentials allow no copy.
  bool copy_on_server(const DataFile& file, const SameFiles::Match& match) const {
    try {
      remote_.copy(MirrorFiles::name_in(match.item->name(), match.name),
                   MirrorFiles::name_in(id_, file.entry.name),
                   may_link(match.item->entry.manifest.value_or(Manifest{}), manifest_));
      return true;
    } catch (const Error&) {
      if (!is_here(file)) throw;
      return false;
    }
  }

  void commit(const Ownership& ownership) const {
    const MirrorFiles now{remote_.list("")};
    ownership.check(now.listing);
    for (const FileEntry& file : manifest_.files) {
      if (!now.has(id_, file)) fail(ErrorCode::io, "{} of {} has not arrived in full", file.name, id_);
    }
    link_.mirror.put_texts({{MirrorFiles::name_in(id_, manifest_name), manifest_text_}});
  }

  const Link& link_;
  FileSystem& fs_;
  Remote& remote_;
  const MirrorScan& scan_;
  const Path& top_;
  const std::string& id_;
  std::string manifest_text_;
  Manifest manifest_;
  std::string marker_;
  const Item* there_ = nullptr;
};

}  // namespace

void check_and_put(FileSystem& fs, Remote& remote, const Path& top, const std::string& id,
                   const std::vector<DataFile>& files, const std::vector<std::string>& small_files) {
  std::vector<std::string> names;
  names.reserve(files.size() + small_files.size());
  for (const std::string& name : small_files) names.push_back(MirrorFiles::name_in(id, name));
  for (const DataFile& file : files) {
    check_file(fs, top / id, file, remote.tick);
    names.push_back(MirrorFiles::name_in(id, file.entry.name));
  }
  remote.put(top, names);
  // The page cache counts against a cgroup's limit, and the trainer will not read these files.
  for (const DataFile& file : files) fs.open(top / id / file.entry.name)->evict();
}

void upload(const Link& link, const Ownership& ownership, const MirrorScan& scan, const Path& top,
            const std::string& id, OtherHosts* others) {
  Upload(link, scan, top, id).run(ownership, others);
}

}  // namespace ckpt::internal
