// One libFuzzer program, which goes by the name that it is called by: fuzz-index, fuzz-chunk and so on.
#include <cerrno>
#include <map>

#include "base/cgroup.hpp"
#include "base/names.hpp"
#include "formats/native/index.hpp"
#include "formats/native/manifest.hpp"
#include "formats/text/escape.hpp"
#include "formats/text/time.hpp"
#include "formats/text/units.hpp"
#include "fuzz.hpp"
#include "health/visible_gpus.hpp"
#include "retention/policy_text.hpp"
#include "store/batch_sizes.hpp"
#include "store/state.hpp"

using namespace ckpt;
using namespace ckpt::internal;

namespace {

// With a checksum that fits, or nothing would get past it.
std::string resealed(std::string_view text) {
  const std::string body(text.substr(0, text.rfind("  \"checksum\"")));
  return body + "  \"checksum\": \"" + to_hex(checksum_of(bytes_of(body))) + "\"\n}\n";
}

void fuzz_index(std::string_view input) {
  const Index index = parse_index(input);
  const Index again =
      parse_index(encode_index(index.files, index.tensors, encode_trees(index.state, index.config)));
  require(again.state == index.state && again.config == index.config);
}

void fuzz_chunk(std::string_view input) {
  static ChunkEncoder encoder;
  static ChunkDecoder decoder;
  const ByteSpan raw = bytes_of(input).first(input.size() / 4 * 4);
  Bytes encoded(raw.size() + ChunkEncoder::spare_bytes), decoded(raw.size());
  const auto [encoding, size] = encoder.encode(DType::float32, raw, encoded.data());
  decoder.decode(encoding, std::span(encoded).first(size), decoded.size(), decoded.data());
  require(std::ranges::equal(decoded, raw));
  if (input.size() < 2) return;
  decoded.resize(1 + static_cast<std::uint8_t>(input[0]) * std::size_t{256} +
                 static_cast<std::uint8_t>(input[1]));
  decoder.decode(Encoding::planes, bytes_of(input.substr(2)), decoded.size(), decoded.data());
}

void fuzz_manifest(std::string_view input) {
  const std::string text = resealed(input);
  may_refuse([&] { parse_origin(text); });
  may_refuse([&] { parse_metrics(text); });
  const std::string once = encode_manifest(parse_manifest(text));
  require(encode_manifest(parse_manifest(once)) == once);
}

void fuzz_state(std::string_view input) {
  const std::string text = resealed(input);
  may_refuse([&] { parse_writer(text); });
  may_refuse([&] { parse_batch_sizes(text); });
  const StoreState state = parse_state(text);
  if (!Line(state.moves).contains(2)) time_abandoned(state.moves, 2);
  require(parse_state(encode_state(state)) == state);
}

void fuzz_policy(std::string_view input) {
  Retention policy = parse_policy(input);
  policy.keep_last = policy.keep_last ? std::nullopt : std::optional(7);
  policy.best_metric = "a\"\\é";
  const std::string rewritten = rewrite_policy(input, policy);
  bool reads_back = false;
  may_refuse([&] { reads_back = parse_policy(rewritten) == policy; });
  require(reads_back);
}

void fuzz_text(std::string_view input) {
  may_refuse([&] { parse_size(input); });
  may_refuse([&] { parse_duration(input); });
  may_refuse([&] { parse_count(input); });
  may_refuse([&] { parse_number(input); });
  parse_timestamp(input);
  parse_loose_timestamp(std::string(input));
  is_checkpoint_file(input);
  step_in_name(input);
  visible_gpus(std::string(input).c_str(), {"GPU-ab", std::nullopt, "GPU-ac"});
  find_cgroup("memory", input, input);
  const std::string escaped = escape_for_terminal(input);
  require(escape_for_terminal(escaped) == escaped && escaped.find('\x1b') == std::string::npos);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static const std::map<std::string_view, void (*)(std::string_view)> targets{
      {"index", fuzz_index}, {"chunk", fuzz_chunk},   {"manifest", fuzz_manifest},
      {"state", fuzz_state}, {"policy", fuzz_policy}, {"text", fuzz_text},
      {"file", fuzz_file},   {"pickle", fuzz_pickle}, {"json", fuzz_json},
      {"names", fuzz_names}, {"dcp", fuzz_dcp}};
  static const auto target = targets.at(std::string_view(program_invocation_short_name).substr(5));
  may_refuse([&] { target({data, size}); });
  return 0;
}
