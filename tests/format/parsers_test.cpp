#include <numeric>

#include "formats/native/limits.hpp"
#include "formats/native/sealed_json.hpp"
#include "formats/native/wire.hpp"
#include "formats/text/escape.hpp"
#include "formats/text/time.hpp"
#include "formats/text/units.hpp"
#include "pipeline/tensor_reader.hpp"
#include "support/process.hpp"
#include "support/toy_trainer.hpp"

namespace {

// Changes the manifest as a newer or a careless writer would: with a checksum that fits.
void rewrite_manifest(const fs::path& folder, const std::function<void(Json&)>& change) {
  Json json = Json::parse(read_text(folder / "manifest.json"));
  json.erase("checksum");
  change(json);
  write_text(folder / "manifest.json", seal("libckpt checkpoint", json));
}

void rewrite_index(const fs::path& folder, const std::string& index) {
  write_text(folder / "rank-00000.index", index);
  rewrite_manifest(folder, [&](Json& json) {
    json["files"][2].update({{"size", index.size()}, {"checksum", to_hex(checksum_of(bytes_of(index)))}});
  });
}

std::string index_with(const std::function<void(WireWriter&)>& write) {
  WireWriter wire{file_header("CKPTINDX")};
  wire.varint(1);
  wire.text("rank-00000.data");
  write(wire);
  return wire.bytes;
}

}  // namespace

TEST_CASE("a newer format is refused by name, is not taken for damage, and is never pruned") {
  const TempDir temp;
  train(temp.path, 3, {.every = 1});
  const auto [field, value, named] =
      GENERATE(std::tuple("version", Json(2), "version 2"), std::tuple("features", Json{"deltas"}, "deltas"));
  for (const char* id : {"step-00000001", "step-00000003"})
    rewrite_manifest(temp / id, [&](Json& json) { json[field] = value; });
  ToyTrainer trainer(temp.path);
  CHECK_THAT(error_from(ErrorCode::unsupported, [&] { trainer.resume(); }), ContainsSubstring(named));
  CHECK(Store(temp.path).prune({.overrides = {.keep_last = 1}}).errors.size() == 2);
  CHECK(live_steps(temp.path) == Steps{1, 2, 3});
}

TEST_CASE("no name inside a file leads outside its folder") {
  const TempDir temp;
  train(temp / "run", 4, {.every = 1});
  write_text(temp / "secret", "keep me");
  const std::string name = GENERATE("../../secret", "/etc/passwd", "..", "", "a\\b");
  CAPTURE(name);
  for (const char* id : {"run/step-00000001", "run/step-00000002", "run/step-00000003"}) {
    rewrite_manifest(temp / id, [&](Json& json) { json["files"].push_back({{"name", name}, {"size", 7}}); });
  }
  CHECK_THAT(Store(temp / "run").find("1").problem, ContainsSubstring("outside its folder"));
  const auto two_days_later = [] { return system_time() + std::chrono::days(2); };
  Access::make<Store>(Context{.directory = temp / "run", .now = two_days_later})
      .prune({.overrides = {.keep_last = 1}});
  CHECK(live_steps(temp / "run") == Steps{2, 3, 4});
  CHECK(read_text(temp / "secret") == "keep me");
  CHECK_THAT(
      error_from(ErrorCode::damaged, [&] { parse_index(encode_index({name}, {}, encode_trees(Map{}, {}))); }),
      ContainsSubstring("outside its folder"));
}

TEST_CASE("claims past the limits are refused under a memory cap") {
  const TempDir temp;
  train(temp.path, 1, {});
  const fs::path folder = temp / "step-00000001";
  const auto check_refused = [&](const char* words) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    const Outcome outcome = run_ckpt({"verify", folder});  // a sanitizer reserves terabytes of addresses
#else
    const Outcome outcome = run_shell("ulimit -v 200000; ckpt verify " + shell_word(folder));
#endif
    CHECK(outcome.status == 3);
    CHECK_THAT(outcome.out, ContainsSubstring(words));
  };
  const auto tensor_of = [](const Shape& shape) {
    return index_with([&](WireWriter& wire) {
      wire.varint(1);
      wire.text("float32");
      wire.varint(shape.size());
      for (const std::int64_t length : shape) wire.varint(static_cast<std::uint64_t>(length));
      wire.varint(1);
      wire.bytes.append(shape.size(), '\0');
      for (const std::int64_t length : shape) wire.varint(static_cast<std::uint64_t>(length));
      wire.bytes.append(40, '\0');
    });
  };
  const std::vector<std::pair<std::string, const char*>> indexes{
      {index_with([](WireWriter& wire) { wire.varint(limits::tensors + 1); }), "the limit is 2000000"},
      {index_with([](WireWriter& wire) { wire.varint(limits::tensors); }), "too short"},
      {tensor_of({1LL << 40}), "too short"},
      {tensor_of({1LL << 40, 1LL << 40}), "impossible size"},
      {tensor_of(Shape(65, 1)), "the limit is 64"},
      {index_with([](WireWriter& wire) {
         wire.varint(0);
         for (int level = 0; level < 100'000; ++level) wire.bytes += "\x07\x01";
       }),
       "deeper than 100"}};
  for (const auto& [index, words] : indexes) {
    rewrite_index(folder, index);
    check_refused(words);
  }
  const std::string deep = "{\"a\":" + std::string(100'000, '[');
  write_text(folder / "manifest.json",
             deep + "  \"checksum\": \"" + to_hex(checksum_of(bytes_of(deep))) + "\"\n}\n");
  check_refused("deeper than 16");
  fs::resize_file(folder / "manifest.json", std::uint64_t{50} << 30);
  check_refused("the limit is 8388608");
}

TEST_CASE("what could not be read back is refused when it is saved") {
  const TempDir temp;
  Value tree;
  for (int level = 0; level < 101; ++level) tree = List{tree};
  Manager manager(temp.path);
  manager.track("tree", state_of(tree));
  CHECK_THAT(error_from(ErrorCode::invalid_argument, [&] { manager.save({}); }), ContainsSubstring("deeper"));
  tree = Map{{"bad", TensorView{.shape = {3}}}};
  CHECK_THAT(error_from(ErrorCode::invalid_argument, [&] { manager.save({}); }),
             ContainsSubstring("tree.bad"));
  CHECK(Store(temp.path).list(true).empty());
}

TEST_CASE("a tensor in pieces is read whole, and pieces must fill it") {
  const TempDir temp;
  std::vector<FileEntry> entries;
  TensorRecord tensor{DType::uint8, {2, 3}, {}};
  for (const auto& [column, bytes] : {std::pair(0, std::string("ad")), std::pair(1, std::string("bcef"))}) {
    write_text(temp / bytes, file_header(data_magic) + bytes);
    tensor.pieces.push_back({{0, column},
                             {2, std::ssize(bytes) / 2},
                             entries.size(),
                             combine(std::vector<Hash128>(1, hash_of(bytes_of(bytes)))),
                             {{file_header_bytes, static_cast<std::uint32_t>(bytes.size()), Encoding::raw,
                               checksum_of(bytes_of(bytes))}}});
    entries.push_back({bytes, file_header_bytes + bytes.size()});
  }
  const auto parse = [&] {
    return parse_index(encode_index({"ad", "bcef"}, {tensor}, encode_trees(Map{{"t", SavedTensor{}}}, {})));
  };
  TensorReader reader({parse(), std::make_unique<DataFiles>(real_file_system(), temp.path, entries)}, 2);
  const Value loaded = load_tensors(reader.index().state.as<Map>().at("t"),
                                    [&](const TensorReads& reads) { reader.read(reads); });
  CHECK(std::string(static_cast<const char*>(loaded.as<TensorView>().data), 6) == "abcdef");

  tensor.pieces[1].offset = {0, 0};
  CHECK_THAT(error_from(ErrorCode::damaged, parse), ContainsSubstring("overlap"));
  tensor.pieces.pop_back();
  CHECK_THAT(error_from(ErrorCode::damaged, parse), ContainsSubstring("gap"));
}

TEST_CASE("sizes and times are read as people type them") {
  CHECK(parse_size("500G") == 500ULL << 30);
  CHECK(parse_size("1.5 TiB") == 3ULL << 39);
  CHECK(parse_size(" 20gb ") == 20'000'000'000);
  CHECK(parse_size("2\u00A0KB") == 2000);
  CHECK(parse_size("1_000") == 1000);
  CHECK(parse_duration("90m").count() == 5400);
  CHECK(parse_duration("7d").count() == 604800);
  CHECK(parse_duration("1H 30min").count() == 5400);
  CHECK(parse_duration("1D1H30M").count() == 91800);
  CHECK(parse_duration("1.5 hours").count() == 5400);
  CHECK(parse_count("000100") == 100);
  for (const char* bad : {"", "G", "-1G", "1,5G", "5 parsecs", "99999999P", "1.2.3M", "nan"})
    error_from(ErrorCode::invalid_argument, [&] { parse_size(bad); });
  for (const char* bad : {"", "90", "h", "1h30", "-2h", "3 months", "1e99d", "1w1M", "1d 30M", "1h1s1M"})
    error_from(ErrorCode::invalid_argument, [&] { parse_duration(bad); });
  for (const std::uint64_t bytes :
       {0ULL, 1ULL, 1000ULL, 1024ULL, 500ULL << 30, 20'000'000'000ULL, 123'456'789ULL})
    CHECK(parse_size(format_exact_size(bytes)) == bytes);
  for (const int seconds : {0, 59, 5400, 700'001})
    CHECK(parse_duration(format_duration(std::chrono::seconds(seconds))).count() == seconds);
}

TEST_CASE("a time's zone is read in each of its usual forms") {
  for (const char* text :
       {"2026-01-02 03:04:05.5", "2026-01-02T03:04:05.500Z", "2026-01-02 04:04:05.5+01:00",
        "2026-01-02T08:34:05.5+0530", "2026-01-02 04:04:05.5+01", "2026-01-01 22:04:05.5 -0500"})
    CHECK(format_timestamp(parse_loose_timestamp(text).value_or(Timestamp{})) ==
          "2026-01-02T03:04:05.500000Z");
  for (const char* bad : {"2026-01-02 03:04:05+1", "2026-01-02 03:04:05+", "2026-01-02 03:04:05+2500"})
    CHECK_FALSE(parse_loose_timestamp(bad));
}

TEST_CASE("text for a terminal keeps accents and loses control characters") {
  CHECK(escape_for_terminal("café 模型") == "café 模型");
  CHECK(escape_for_terminal("a\x1b[2J\n\xc2\x9b\xff") == "a\\x1b[2J\\x0a\\xc2\\x9b\\xff");
}
