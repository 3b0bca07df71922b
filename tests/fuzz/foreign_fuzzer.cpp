#include "foreign/contents.hpp"
#include "foreign/series.hpp"
#include "formats/foreign/loose_json.hpp"
#include "formats/pt/pt.hpp"
#include "formats/pt/zip.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"
#include "fuzz.hpp"
#include "store/usual_layout.hpp"

using namespace ckpt;
using namespace ckpt::internal;

// Both forms of torch.save, safetensors and llm.c, then all that an import and an export do with them.
void fuzz_file(std::string_view input) {
  const auto contents = contents_of(parse_foreign_file(source_of(std::string(input))), {});
  may_refuse([&] { contents->check([](std::uint64_t) {}); });
  std::set<std::string> replaced;
  const Value state = with_plain_types(usual_layout(*contents).state, replaced);
  if (tensor_bytes_in(state) > 1 << 16) return;
  write_pt(state, std::bind_front(&Contents::read, contents), [](ByteSpan) {});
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
  match_pattern(name, other);
}
