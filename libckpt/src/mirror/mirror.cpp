#include "mirror/mirror.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/names.hpp"
#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "retention/policy_text.hpp"
#include "store/removal.hpp"

namespace ckpt::internal {
namespace {

// A folder for the small files of one call, because a Remote moves only files.
class ScratchFolder {
 public:
  ScratchFolder(FileSystem& fs, const Path& parent) : path(parent / ("ckpt-" + random_hex())), fs_(fs) {
    try {
      create_directories(fs, path);
    } catch (const Error& error) {
      throw SetupError(
          error.code(),
          fmt::format("{}; a mirror needs a temporary directory, which TMPDIR names", error.what()));
    }
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    try {
      remove_tree(fs_, path);
    } catch (const std::exception&) {
      // Ignored: the system clears its temporary directory.
    }
  }

  const Path path;

 private:
  FileSystem& fs_;
};

Path temporary_directory() {
  const char* set = std::getenv("TMPDIR");
  return set && *set == '/' ? set : "/tmp";
}

std::shared_ptr<Remote> remote_for(const Context& outside, const Address& address) {
  return address.kind == Address::Kind::directory ? directory_remote(*outside.fs, address.path)
                                                  : rclone_remote(address);
}

// Returns the files that a Catalog reads, and the records.
std::vector<std::string> small_file_names(const MirrorFiles& files) {
  std::vector<std::string> names = claim_names(files.listing);
  for (const auto& [name, file] : files.listing) {
    const std::size_t slash = name.find('/');
    const std::string folder = name.substr(0, slash), inner = name.substr(slash + 1);
    const bool is_in_folder = slash != std::string::npos && !folder.starts_with('.');
    const bool is_wanted =
        is_in_folder ? inner == manifest_name || inner == metrics_name ||
                           ((inner == origin_name || is_marker(inner)) && !files.has(folder, manifest_name))
                     : name == state_name || name == policy_name || is_change_name(name);
    if (is_wanted && file.size <= limits::json_bytes && name.find('\n') == std::string::npos)
      names.push_back(name);
  }
  return names;
}

}  // namespace

MirrorScan::MirrorScan(const Context& outside, const Address& address, const std::shared_ptr<Remote>& remote,
                       MirrorFiles found)
    : files_(std::make_shared<MirrorFiles>(std::move(found))),
      view_(std::make_shared<MirrorView>(remote, files_, address.text)),
      context_{address.text, outside.log, view_.get(), outside.now, outside.host} {
  read_claim();
  if (!claim_.state.empty()) view_->set_file(state_name, claim_.state);
  view_->set_file(policy_name, policy_text_ = claim_.policy);
  owner_state_ = catalog_.emplace(context_).state();
  read_changes();
}

// A claim that does not parse was cut short, and its writer has not gone on from it.
void MirrorScan::read_claim() {
  const std::vector<std::string> names = claim_names(files_->listing);
  for (auto name = names.rbegin(); name != names.rend(); ++name) {
    try {
      claim_ = with_context(*name, [&] { return parse_claim(files_->texts.at(*name)); });
      has_whole_claim_ = name == names.rbegin();
      return;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::damaged) throw;
    }
  }
  if (const std::string* state = files_->text(std::string(state_name))) claim_.state = *state;
  if (const std::string* policy = files_->text(std::string(policy_name))) claim_.policy = *policy;
}

void MirrorScan::read_changes() {
  std::vector<Change> found;
  for (const auto& [name, text] : files_->texts) {
    if (!is_change_name(name)) continue;
    try {
      Change change = with_context(name, [&] { return parse_change(text); });
      change.name = name;
      if (change.store == owner_state_.store) found.push_back(std::move(change));
    } catch (const Error& error) {
      // A damaged record was cut short, and the command that wrote it has reported that failure.
      if (error.code() != ErrorCode::damaged) throw;
    }
  }
  const std::set<std::string> undone = undone_moves(found, owner_state_);
  for (const Change& change : found) {
    if (undone.contains(change.name)) {
      changes_.push_back(change);
    } else {
      apply(change);
    }
  }
}

void MirrorScan::apply(const Change& change) {
  changes_.push_back(change);
  if (catalog_->state().changes.contains(change.name)) return;
  if (change.kind == Change::Kind::policy) {
    const std::string text = policy_text_.empty() ? policy_preamble() : policy_text_;
    view_->set_file(policy_name,
                    policy_text_ = rewrite_policy(text, with_change(parse_policy(text), change)));
  }
  view_->set_file(state_name, encode_state(with_change(*catalog_, change)));
  catalog_->reload_state();
}

std::optional<Settings> MirrorScan::owner_policy() const {
  try {
    return claim_.policy.empty() ? std::nullopt : std::optional(to_settings(parse_policy(claim_.policy)));
  } catch (const Error&) {
    return std::nullopt;
  }
}

const Item* MirrorScan::whole(const std::string& folder, const Identity& identity) const {
  const Item* item = files_->has(folder, manifest_name) ? catalog_->named(folder) : nullptr;
  return item && item->is_sound() && *item->entry.identity() == identity ? item : nullptr;
}

Mirror::Mirror(const Context& outside, const Address& address)
    : Mirror(outside, address, remote_for(outside, address)) {}

Mirror::Mirror(Context outside, Address address, std::shared_ptr<Remote> remote)
    : outside_(std::move(outside)),
      address_(std::move(address)),
      remote_(std::move(remote)),
      temporary_directory_(temporary_directory()) {}

Mirror Mirror::second_connection() const {
  Mirror second(outside_, address_);
  second.cache_ = cache_;
  return second;
}

// Returns false if a file has gone since it was listed.
bool Mirror::read_small_files(MirrorFiles& files) const {
  std::vector<std::string> unknown;
  std::unique_lock guard(cache_->mutex);
  for (std::string& name : small_file_names(files)) {
    const RemoteFile& file = files.listing.at(name);
    const auto known = cache_->files.find(name);
    if (known != cache_->files.end() && known->second.text.size() == file.size &&
        known->second.modified.value_or(file.modified) == file.modified) {
      files.texts[name] = known->second.text;
    } else {
      unknown.push_back(std::move(name));
    }
  }
  guard.unlock();
  files.texts.merge(get_texts(unknown));
  guard.lock();
  cache_->files.clear();
  for (const auto& [name, text] : files.texts) cache_->files[name] = {files.listing.at(name).modified, text};
  return std::ranges::all_of(unknown, [&](const std::string& it) { return files.texts.contains(it); });
}

// rclone passes over a missing file in silence, so a file that did not come counts as gone only once a new
// listing lacks it.
std::shared_ptr<MirrorScan> Mirror::scan() const {
  constexpr int attempts = 10;
  for (int attempt = 1; attempt <= attempts; ++attempt) {
    MirrorFiles files{remote_->list("")};
    if (read_small_files(files))
      return std::make_shared<MirrorScan>(outside_, address_, remote_, std::move(files));
  }
  fail(ErrorCode::io, "can't read {}: it lists files that can't be downloaded", address_.text);
}

std::shared_ptr<MirrorView> Mirror::view_with(const Context& local, MirrorFiles files) const {
  return std::make_shared<MirrorView>(remote_, std::make_shared<MirrorFiles>(std::move(files)),
                                      local.directory, local.fs);
}

Texts Mirror::get_texts(const std::vector<std::string>& names) const {
  Texts texts;
  if (names.empty()) return texts;
  const ScratchFolder scratch(*outside_.fs, temporary_directory_);
  remote_->get(names, scratch.path);
  for (const std::string& name : names) {
    if (auto text = read_file(*outside_.fs, scratch.path / name, limits::index_bytes))
      texts[name] = std::move(*text);
  }
  return texts;
}

void Mirror::put_texts(const Texts& texts) const {
  if (texts.empty()) return;
  const ScratchFolder scratch(*outside_.fs, temporary_directory_);
  std::vector<std::string> names;
  for (const auto& [name, text] : texts) {
    create_directories(*outside_.fs, (scratch.path / name).parent_path());
    const auto file = outside_.fs->create(scratch.path / name);
    write_all(*file, bytes_of(text));
    file->close();
    names.push_back(name);
  }
  remote_->put(scratch.path, names);
  const std::scoped_lock guard(cache_->mutex);
  for (const auto& [name, text] : texts) cache_->files[name] = {std::nullopt, text};
}

// The files at the top are brought up to date too, so that a copy of the mirror is a run with this change.
std::string Mirror::publish(MirrorScan& scan, Change change, Texts other_files) const {
  change.name = next_change_name(scan.files().listing);
  change.store = scan.owner_state().store;
  change.time = outside_.now();
  scan.apply(change);
  StoreState state = scan.catalog().state();
  state.is_mirrored = true;
  other_files[change.name] = encode_change(change);
  other_files[std::string(state_name)] = encode_state(state);
  if (change.kind == Change::Kind::policy) other_files[std::string(policy_name)] = scan.policy_text();
  put_texts(other_files);
  return change.name;
}

}  // namespace ckpt::internal
