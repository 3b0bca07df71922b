#include "foreign/contents.hpp"
#include "foreign/pattern.hpp"
#include "foreign/series.hpp"
#include "formats/dcp/dcp.hpp"
#include "formats/foreign/loose_json.hpp"
#include "formats/pt/pt.hpp"
#include "formats/pt/zip.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"
#include "fuzz.hpp"
#include "store/usual_layout.hpp"

using namespace ckpt;
using namespace ckpt::internal;

namespace {

// Does all that an import and an export do with a checkpoint.
void fuzz_contents(ForeignFile file) {
  const auto contents = contents_of(std::move(file), {});
  may_refuse([&] { contents->check([](std::uint64_t) {}); });
  std::set<std::string> replaced;
  const Value state = with_plain_types(usual_layout(*contents).state, replaced);
  if (tensor_bytes_in(state) > 1 << 16) return;
  write_pt(state, std::bind_front(&Contents::read, contents), [](ByteSpan) {});
}

}  // namespace

// Both forms of torch.save, safetensors and llm.c.
void fuzz_file(std::string_view input) { fuzz_contents(parse_foreign_file(source_of(std::string(input)))); }

// The input is a .metadata file, whose reader stops at the pickle's end, and every data file too.
void fuzz_dcp(std::string_view input) {
  const Source all = source_of(std::string(input));
  const std::size_t start = std::min(input.find("PK\3\4"), input.size());
  fuzz_contents(parse_dcp([&](const std::string& name) {
    return name == dcp_metadata_name ? all : part_of(all, start, input.size() - start);
  }));
}

// Within a sound archive, or few inputs would get as far as the pickle.
void fuzz_pickle(std::string_view input) {
  std::string bytes;
  ZipWriter archive([&](ByteSpan part) { bytes += as_text(part); });
  archive.add("a/data.pkl", input);
  if (input.size() % 2 == 0) archive.add("a/constants.pkl", "");
  for (const char key : std::string_view("0123456789"))
    archive.add(std::string("a/data/") + key, std::string(64, key));
  archive.finish();
  fuzz_file(bytes);
}

void fuzz_json(std::string_view input) { parse_loose_json(input); }

void fuzz_names(std::string_view input) {
  const std::string_view name = input.substr(0, std::min<std::size_t>(input.find('\n'), 60));
  for (const char* ending : {"", ".pt"}) {
    if (const auto found = recognize_name(std::string(name) + ending)) require(found->step >= 0);
  }
  const std::string_view other = input.substr(std::min(name.size() + 1, input.size()), 60);
  is_latest_of(name, other);
  recognize_name(name, EntryType::folder, [](std::string_view) { return true; });
  check_pattern(other);
  recognize_by_pattern(name, EntryType::file, other);
}
