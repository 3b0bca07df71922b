#include "mirror/data_file.hpp"

#include <algorithm>
#include <tuple>

#include "base/work.hpp"
#include "formats/fail.hpp"
#include "formats/native/wire.hpp"
#include "pipeline/checkpoint_files.hpp"
#include "pipeline/reuse.hpp"

namespace ckpt::internal {
namespace {

// Each try costs the download of an index, and a shared file is nearly always in the last checkpoint.
constexpr std::size_t most_tries = 2;

// `read` gives the file's bytes to the sink, in parts of any size. Returns false if they end too early.
bool check_stream(const DataFile& file, const std::function<void(const Sink&)>& read) {
  std::vector<Chunk> parts{
      {0, file_header_bytes, Encoding::raw, checksum_of(bytes_of(file_header(data_magic)))}};
  parts.insert(parts.end(), file.chunks.begin(), file.chunks.end());
  auto part = parts.begin();
  Bytes held;
  read([&](ByteSpan bytes) {
    while (!bytes.empty() && part != parts.end()) {
      const ByteSpan taken = bytes.first(std::min<std::size_t>(bytes.size(), part->size - held.size()));
      held.insert(held.end(), taken.begin(), taken.end());
      bytes = bytes.subspan(taken.size());
      if (held.size() < part->size) return;
      if (checksum_of(held) != part->checksum)
        fail(ErrorCode::damaged, "{} does not match its checksum, from byte {}", file.entry.name,
             part->offset);
      held.clear();
      ++part;
    }
  });
  return part == parts.end();
}

}  // namespace

bool DataFile::has_same_bytes(const DataFile& other) const {
  const auto content = [](const Chunk& it) { return std::pair(it.size, it.checksum); };
  return std::ranges::equal(chunks, other.chunks, {}, content, content);
}

std::vector<DataFile> read_data_files(FileSystem& fs, const Path& folder, const Manifest& manifest) {
  const Index index = read_index(fs, folder, manifest);
  const std::vector<FileEntry> entries = data_entries(manifest);
  check_chunks_fill_files(index.tensors, entries);
  std::vector<DataFile> files;
  files.reserve(entries.size());
  for (const FileEntry& entry : entries) files.push_back({entry});
  for (const TensorRecord& tensor : index.tensors) {
    for (const Piece& piece : tensor.pieces)
      files[piece.file].chunks.insert(files[piece.file].chunks.end(), piece.chunks.begin(),
                                      piece.chunks.end());
  }
  for (DataFile& file : files) std::ranges::sort(file.chunks, {}, &Chunk::offset);
  return files;
}

void check_file(FileSystem& fs, const Path& folder, const DataFile& file, const Tick& tick) {
  const Path path = folder / file.entry.name;
  if (const std::string problem = size_problem(file.entry, fs.status(path)); !problem.empty())
    throw Error(ErrorCode::damaged, problem);
  const auto read = [&](const Sink& sink) {
    stream_file(*fs.open(path), 0, file.entry.size, [&](ByteSpan bytes) {
      ++work_counts().mirror;
      tick(0);
      sink(bytes);
    });
  };
  if (!check_stream(file, read)) fail(ErrorCode::damaged, "{} is cut short", file.entry.name);
}

// The small files are downloaded anew, because a scan may know them only from having put them.
void check_in_mirror(const Mirror& mirror, const Item& item) {
  const Manifest& manifest = item.entry.manifest.value_or(Manifest{});
  std::vector<std::string> names{MirrorFiles::name_in(item.name(), manifest_name)};
  for (const FileEntry& file : manifest.files) {
    if (file.checksum) names.push_back(MirrorFiles::name_in(item.name(), file.name));
  }
  auto small = std::make_shared<MirrorFiles>(MirrorFiles{{}, mirror.get_texts(names)});
  if (small->texts.size() < names.size())
    fail(ErrorCode::io, "{} could not be read back from the mirror", item.name());
  for (const auto& [name, text] : small->texts) small->listing[name].size = text.size();
  with_context(manifest_name, [&] { return parse_manifest(small->texts.at(names[0])); });
  MirrorView view(nullptr, small, "/");
  for (const DataFile& file : read_data_files(view, Path("/") / item.name(), manifest)) {
    const std::string name = MirrorFiles::name_in(item.name(), file.entry.name);
    if (!check_stream(file, [&](const Sink& sink) { mirror.remote().read(name, 0, file.entry.size, sink); }))
      fail(ErrorCode::io, "{} could not be read back from the mirror", name);
  }
}

std::vector<const Item*> SameFiles::holders_of(const FileEntry& file) const {
  std::vector<const Item*> holders;
  const auto& items = catalog_.items();
  for (auto it = items.rbegin(); it != items.rend() && holders.size() < most_tries; ++it) {
    if (file.size >= min_shared_bytes / 4 && it->ours && it->is_sound() && it->entry.manifest &&
        std::ranges::count(it->entry.manifest->files, file.size, &FileEntry::size) > 0)
      holders.push_back(&*it);
  }
  return holders;
}

std::optional<SameFiles::Match> SameFiles::find(const DataFile& file) {
  const Context& context = catalog_.context();
  for (const Item* item : holders_of(file.entry)) {
    const auto [known, is_new] = read_.try_emplace(item->name());
    try {
      if (is_new)
        known->second = read_data_files(*context.fs, context.directory / item->name(),
                                        item->entry.manifest.value_or(Manifest{}));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::damaged && error.code() != ErrorCode::not_found) throw;
    }
    for (const DataFile& other : known->second) {
      if (other.has_same_bytes(file)) return Match{item, other.entry.name};
    }
  }
  return std::nullopt;
}

bool may_link(const Manifest& first, const Manifest& second) {
  return first.metadata.kind == Kind::minor && second.metadata.kind == Kind::minor;
}

}  // namespace ckpt::internal
