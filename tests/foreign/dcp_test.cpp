#include "formats/dcp/dcp.hpp"

#include "support/foreign_files.hpp"

using namespace ckpt;
using namespace ckpt::internal;

namespace {

// The fixture is a .metadata file followed by its data file. It has a matrix of the bytes 0 to 11 in two
// shards.
struct DcpFiles {
  std::string all = read_text(fs::path(TEST_SOURCE_DIR) / "fixtures/fuzz_seeds/dcp_metadata_and_data.bin");
  std::string metadata = all.substr(0, all.find("PK\3\4"));
  std::string data = all.substr(metadata.size());

  // Returns nothing if the reader refuses the files, or finds the matrix under another name.
  std::optional<std::string> matrix() const try {
    const ForeignFile file = parse_dcp(
        [&](const std::string& name) { return source_of(name == dcp_metadata_name ? metadata : data); });
    const auto& saved =
        file.root.as<Map>().at("app").as<Map>().at("model").as<Map>().at("w").as<SavedTensor>();
    std::string bytes;
    Bytes buffer;
    const auto read = [&](const SavedTensor& it, std::uint64_t first, std::span<std::byte> packed) {
      file.tensor(it).read(first, packed);
    };
    stream_tensor(saved, read, buffer, [&](ByteSpan part) { bytes += as_text(part); });
    return bytes;
  } catch (const Error&) {
    return std::nullopt;
  }
};

}  // namespace

TEST_CASE("no flipped bit in a Distributed Checkpoint gives a wrong tensor") {
  const std::string expected = counting_up<std::uint8_t>(12);
  DcpFiles files;
  REQUIRE(files.matrix() == expected);
  int wrong = 0;
  for (std::string* file : {&files.metadata, &files.data}) {
    for (std::size_t at = 0; at < file->size(); at += file == &files.data ? 3 : 1) {
      const auto flip = [&] { (*file)[at] = static_cast<char>((*file)[at] ^ 1 << at % 8); };
      flip();
      wrong += files.matrix().value_or(expected) == expected ? 0 : 1;
      flip();
    }
  }
  CHECK(wrong == 0);
}
