#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "formats/fail.hpp"
#include "formats/pt/pt.hpp"
#include "formats/pt/unpickle.hpp"
#include "formats/pt/zip.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"

namespace ckpt::internal {
namespace {

// The legacy form begins with this number. Pickle protocol 1 writes it in decimal digits.
constexpr std::string_view legacy_magic = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
constexpr std::string_view legacy_magic_in_digits = "L119547037146038801333356L";

[[noreturn]] void refuse_big_endian() {
  fail(ErrorCode::unsupported, "it was written on a big-endian machine");
}

void add_crc_checks(const Source& archive, std::vector<ZipEntry> entries, ForeignFile& file) {
  // PyTorch can be told not to compute CRCs, and then writes zeros in their place.
  if (std::ranges::all_of(entries, [](const ZipEntry& it) { return it.crc == 0; })) {
    file.warnings.emplace_back("it was saved without CRCs, so damage to its tensors can't be seen");
    return;
  }
  for (const ZipEntry& entry : entries) file.checked_bytes += entry.size;
  file.checks.emplace_back([archive, entries = std::move(entries)](const Tick& tick) {
    for (const ZipEntry& entry : entries) {
      if (crc_of(*open_zip_entry(archive, entry), tick) != entry.crc)
        fail(ErrorCode::damaged, "{} does not match its CRC", entry.name);
    }
  });
}

void parse_zip_form(const Source& archive, ForeignFile& file) {
  std::vector<ZipEntry> entries = read_zip_directory(archive);
  const auto main = std::ranges::find_if(entries, [](const ZipEntry& it) {
    return it.name.substr(std::min(it.name.find('/'), it.name.size())) == "/data.pkl";
  });
  if (main == entries.end())
    fail(ErrorCode::unsupported, "it is a zip archive, but not one from torch.save; unpack it first");
  const std::string folder = main->name.substr(0, main->name.find('/') + 1);
  std::map<std::string, std::pair<const ZipEntry*, Source>> by_name;
  for (const ZipEntry& entry : entries) by_name[entry.name].first = &entry;
  const auto open = [&](const std::string& name) -> Source {
    const auto found = by_name.find(folder + name);
    if (found == by_name.end()) return nullptr;
    auto& [entry, source] = found->second;
    if (!source) source = open_zip_entry(archive, *entry);
    return source;
  };
  if (const Source order = open("byteorder"); order && order->size() == 3) refuse_big_endian();
  Cursor cursor(open("data.pkl"));
  file.format = open("constants.pkl") ? "torch::save" : "torch.save";
  file.root = unpickle(
      parse_pickle(cursor),
      [&](const std::string& key, std::uint64_t /*bytes*/) {
        Source storage = open("data/" + key);
        if (!storage) fail(ErrorCode::damaged, "its zip archive lacks the storage data/{}", key);
        return storage;
      },
      file);
  add_crc_checks(archive, std::move(entries), file);
}

// The legacy form consists of five pickles and then the storages. The last pickle lists the storages in
// order, and each storage is preceded by its number of elements.
void parse_legacy_form(const Source& source, ForeignFile& file) {
  Cursor cursor(source);
  const FindStorage no_storage = [](const std::string&, std::uint64_t) -> Source {
    fail(ErrorCode::damaged, "its header holds a tensor");
  };
  const auto next_value = [&] { return unpickle(parse_pickle(cursor), no_storage, file); };
  next_value();
  next_value();
  const Value system = next_value();
  if (const Value* order = system.as<Map>().find("little_endian"); order && *order == Value(false))
    refuse_big_endian();
  const Pickle pickle = parse_pickle(cursor);
  const Value keys = next_value();

  // Only the main pickle knows the storages' sizes in bytes, and they decide where each one lies.
  std::map<std::string, std::uint64_t> sizes;
  for (const PickleNode& node : pickle.nodes) {
    if (node.kind != PickleNode::Kind::persistent || node.items[0]->items.size() < 5) continue;
    const std::vector<PickleNode*>& fields = node.items[0]->items;
    const auto dtype = dtype_of_storage(fields[1]->scalar.as<std::string>());
    const auto bytes =
        checked_byte_size(dtype.value_or(DType::uint8), {fields[4]->scalar.as<std::int64_t>()});
    sizes.try_emplace(fields[2]->scalar.as<std::string>(), bytes.value_or(0));
  }
  std::map<std::string, Source> storages;
  for (const Value& key : sequence_of(keys)) {
    const std::uint64_t bytes = sizes[key.as<std::string>()];
    cursor.skip(8);
    storages[key.as<std::string>()] = part_of(source, cursor.position(), bytes);
    cursor.skip(bytes);
  }
  file.format = "torch.save, older form";
  file.root = unpickle(
      pickle,
      [&](const std::string& key, std::uint64_t /*bytes*/) {
        if (!storages.contains(key)) fail(ErrorCode::damaged, "it lacks the storage {}", key);
        return storages[key];
      },
      file);
}

// Adds to `names` every class and function that has only a placeholder in the tree. Returns the tree, with
// the dicts that write_pt() made of tagged nodes turned back into tagged nodes.
Value collect_placeholders(const Value& value, std::set<std::string>& names) {
  if (const auto* tagged = value.get_if<Tagged>()) {
    if (tagged->tag() == global_tag) names.insert(tagged->value().as<std::string>());
    if (tagged->tag() == object_tag) names.insert(tagged->value().as<Map>().at("class").as<std::string>());
    return Tagged(tagged->tag(), collect_placeholders(tagged->value(), names));
  }
  const Map* map = value.get_if<Map>();
  const Value* tag = map && map->size() == 2 && map->find("value") ? map->find(exported_tag_key) : nullptr;
  if (tag && tag->get_if<std::string>())
    return Tagged(tag->as<std::string>(), collect_placeholders(map->at("value"), names));
  return map_children(value, [&](const Value& child) { return collect_placeholders(child, names); });
}

}  // namespace

bool is_pt(std::string_view head) {
  return head.starts_with("PK\3\4") || head.starts_with(legacy_magic_in_digits) ||
         (head.starts_with('\x80') && head.substr(0, 24).find(legacy_magic) != std::string_view::npos);
}

ForeignFile parse_pt(const Source& source) try {
  ForeignFile file;
  if (source->text(0, 2) == "PK") {
    parse_zip_form(source, file);
  } else {
    parse_legacy_form(source, file);
  }
  if (file.format == "torch::save") file.root = from_libtorch_archive(file.root);
  std::set<std::string> unknown;
  file.root = collect_placeholders(file.root, unknown);
  if (unknown.empty()) return file;
  constexpr std::size_t shown = 8;
  const auto end = std::next(unknown.begin(), static_cast<std::ptrdiff_t>(std::min(unknown.size(), shown)));
  file.warnings.push_back(
      fmt::format("nothing in a pickle is run, so these classes and functions are read as placeholders that "
                  "keep their data: {}{}",
                  fmt::join(unknown.begin(), end, ", "), unknown.size() > shown ? ", ..." : ""));
  return file;
} catch (const Error& error) {
  if (error.code() != ErrorCode::mismatch) throw;
  fail(ErrorCode::damaged, "it is not laid out as torch.save does it: {}", error.what());
}

}  // namespace ckpt::internal
