#include <cmath>

#include "foreign/pattern.hpp"
#include "foreign/series.hpp"
#include "formats/foreign/loose_json.hpp"
#include "formats/pt/zip.hpp"
#include "support/foreign_files.hpp"

using namespace ckpt;
using namespace ckpt::internal;

namespace {

ForeignFile parsed(std::string bytes) { return parse_foreign_file(source_of(std::move(bytes))); }

std::string pt_with_pickle(const std::string& pickle) {
  std::string bytes;
  ZipWriter archive([&](ByteSpan part) { bytes += as_text(part); });
  archive.add("a/data.pkl", pickle);
  archive.add("a/data/0", "12345678");
  archive.finish();
  return bytes;
}

std::string safetensors_with(const std::string& header, const std::string& data) {
  std::string bytes;
  append_number<std::uint64_t>(bytes, header.size());
  return bytes + header + data;
}

std::string repeated(const std::string& text, int times) {
  std::string result;
  while (times-- > 0) result += text;
  return result;
}

}  // namespace

TEST_CASE("llm.c's model files are read in both precisions") {
  const bool is_bfloat16 = GENERATE(false, true);
  const ForeignFile file = parsed(llmc_model(is_bfloat16));
  const Map& model = file.root.as<Map>().at("model").as<Map>();
  CHECK(model.size() == 16);
  CHECK(describe(model.at("fcprojw")) == (is_bfloat16 ? "bfloat16[2, 4, 16]" : "float32[2, 4, 16]"));
  CHECK(file.config.as<Map>().at("vocab_size") == Value(5));
  if (is_bfloat16) return;
  std::array<float, 4> last{};
  file.tensor(model.at("lnfb").as<SavedTensor>()).read(0, std::as_writable_bytes(std::span(last)));
  CHECK(last[3] == llmc_parameters - 1);
  CHECK_THAT(error_from(ErrorCode::damaged, [] { parsed(llmc_model().substr(0, 2000)); }),
             ContainsSubstring("truncated"));
}

TEST_CASE("llm.c's state files are read with and without master weights and shuffling") {
  const bool has_extras = GENERATE(false, true);
  const Map state = parsed(llmc_state(40, 1, 2, has_extras)).root.as<Map>();
  CHECK((state.at("step") == Value(40) && state.at("rank") == Value(1)));
  CHECK(state.at("optimizer").as<Map>().size() == (has_extras ? 3 : 2));
  CHECK(state.at("optimizer").as<Map>().at("v").as<SavedTensor>().shape == Shape{llmc_parameters / 2});
  CHECK(state.at("loader").as<Map>().at("sample") == Value(77));
  if (has_extras) CHECK(describe(state.at("loader").as<Map>().at("intra_shard_indices")) == "int32[50]");
}

TEST_CASE("safetensors headers as real files have them are read, and broken ones are refused") {
  const std::string entry = R"("a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]})";
  CHECK(parsed(safetensors_with(" \n{\"__metadata__\":null," + entry + "}", "xy")).root.as<Map>().size() ==
        1);
  const auto [header, data, cause] = GENERATE_COPY(table<std::string, std::string, std::string>(
      {{"{" + entry + "}", "xyz", "gap"},
       {"{" + entry + "," + entry + "}", "xy", "twice"},
       {"{" + entry + R"(,"b":{"dtype":"U8","shape":[1],"data_offsets":[1,2]}})", "xy", "overlap"},
       {R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,2]}})", "xy", "do not fit"},
       {R"({"a":{"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]}})", "", "impossible"},
       {R"({"a":{"dtype":"U8","shape":"2"}})", "", "the tensor a"}}));
  const std::string bytes = safetensors_with(header, data);
  CHECK_THAT(error_from(ErrorCode::damaged, [&] { parsed(bytes); }), ContainsSubstring(cause));
}

TEST_CASE("a pickle can't make the reader leave a storage, or work without end") {
  using namespace std::string_literals;
  const auto tensor = [](const std::string& offset_shape_strides) {
    return "ctorch._utils\n_rebuild_tensor_v2\n((U\7storagectorch\nFloatStorage\nU\0010U\3cpuK\2tQ" +
           offset_shape_strides + "tR.";
  };
  CHECK(describe(parsed(pt_with_pickle(tensor("K\1(K\1t(K\1t"))).root) == "float32[1]");
  const auto [pickle, code, cause] = GENERATE_COPY(table<std::string, ErrorCode, std::string>(
      {{tensor("K\1(K\2t(K\1t"), ErrorCode::damaged, "does not fit"},
       {tensor("K\1(K\2t(I-1\nt"), ErrorCode::damaged, "does not fit"},
       {tensor("K\1(I99999999999\nt(K\0t"s), ErrorCode::unsupported, "expanded"},
       {"N" + repeated("2\x86", 60) + ".", ErrorCode::unsupported, "far larger"},
       {"N" + repeated("\x85", 100'000) + ".", ErrorCode::unsupported, "nested"},
       {"\x8e\xff\xff\xff\xff\xff\xff\xff\x7f.", ErrorCode::damaged, "truncated"},
       {"h\1.", ErrorCode::damaged, "has not stored"}}));
  const std::string bytes = pt_with_pickle(pickle);
  CHECK_THAT(error_from(code, [&] { parsed(bytes); }), ContainsSubstring(cause));
}

TEST_CASE("JSON may have NaN and infinities, as Python writes it") {
  const List values = parse_loose_json(R"([NaN, -Infinity, Infinity, "a \" NaN"])").as<List>();
  CHECK(std::isnan(values[0].as<double>()));
  CHECK(List(values.begin() + 1, values.end()) == List{-HUGE_VAL, HUGE_VAL, "a \" NaN"});
  error_from(ErrorCode::unsupported, [] { parse_loose_json(repeated("[", 100'000)); });
}

TEST_CASE("a name tells its series and its number, or is left alone") {
  const auto [name, series, step] = GENERATE(table<std::string, std::string, int>(
      {{"checkpoint_epoch10.pt", "checkpoint_epoch{epoch}.pt", 10},
       {"resnet50_ep_007.pth.tar", "resnet50_ep_{epoch}.pth.tar", 7},
       {"epoch=1-step=100.ckpt", "epoch={epoch}-step={step}.ckpt", 100},
       {"epoch=1-step=100-v1.ckpt", "epoch={epoch}-step={step}-v1.ckpt", 100},
       {"epoch=02-val_loss=-0.32.ckpt", "epoch={epoch}-val_loss=*.ckpt", 2},
       {"lr=0.01-Step_5-loss_weight=0.5.pt", "lr=0.01-Step_{step}-loss_weight=0.5.pt", 5},
       {"model_2_iter300.safetensors", "model_2_iter{step}.safetensors", 300},
       {"epoch=1_val_loss=0.5_lr=0.01.ckpt", "epoch={epoch}_val_loss=*_lr=0.01.ckpt", 1},
       {"ckpt_epoch5_batch100.pt", "ckpt_epoch{epoch}_batch{step}.pt", 100},
       {"ckpt-12.pt", "ckpt-{step}.pt", 12},
       {"000500.pt", "{step}.pt", 500},
       {"checkpoint-500", "checkpoint-{step}", 500},
       {"state_00000020_00003.bin", "model_{step}.bin", 20}}));
  const EntryType type = name.find('.') == std::string::npos ? EntryType::folder : EntryType::file;
  const SeriesName found = recognize_name(name, type).value_or(SeriesName{});
  CHECK((found.series == series && found.step == step));
  for (const char* other :
       {"resnet50.pt", "fold1.pt", "gemma-it-2.pt", "model_20240101.pt", "seed_42.pt", "rng_state_0.pth",
        "model-00001-of-00003.safetensors", "model_7b.pt", "model_1.5.pt", "epoch3.pt.tmp", ".epoch3.pt",
        "epoch3.png", "last.ckpt", "consolidated.00.pth", "step_99999999999999999999.pt"}) {
    CAPTURE(other);
    CHECK_FALSE(recognize_name(other));
  }
}

TEST_CASE("scores in a name go by their whole key") {
  for (const char* name :
       {"epoch=0_val_loss=0.25.ckpt", "model_epoch1_val_loss_0.25.pt", "epoch=1-bs=32-val_loss=0.25.ckpt"})
    CHECK(recognize_name(name).value_or(SeriesName{}).metrics == Metrics{{"val_loss", 0.25}});
  CHECK(is_latest_of("model_latest.pt", "model_epoch{epoch}.pt"));
  CHECK_FALSE(is_latest_of("model_latest.pt", "model_ema_epoch{epoch}.pt"));
}

TEST_CASE("a pattern names other series") {
  CHECK(match_pattern("gan_0.3_G0012.pkl", "gan_*_G{step:04d}.pkl").value_or(PatternMatch{}).step == 12);
  CHECK_FALSE(match_pattern("ckpt_12.pth.part", "ckpt_{step}.pth"));
  for (const char* bad : {"ckpt_*.pth", "ckpt_{stpe}.pth", "sub/{step}.pt", "ckpt_{rank}.pt"})
    error_from(ErrorCode::invalid_argument, [&] { check_pattern(bad); });
}
