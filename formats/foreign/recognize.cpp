#include <algorithm>
#include <array>

#include "formats/fail.hpp"
#include "formats/foreign/foreign_file.hpp"
#include "formats/llmc/llmc.hpp"
#include "formats/pt/pt.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "formats/text/units.hpp"

namespace ckpt::internal {
namespace {

using namespace std::string_view_literals;

struct Signature {
  std::string_view start;
  std::string_view description;
};

constexpr std::array text_signatures{
    Signature{"version https://git-lfs", "a Git LFS pointer, not the file itself; run `git lfs pull`"},
    Signature{"/annex/objects/", "a git-annex pointer, not the file itself; run `git annex get`"},
    Signature{"<?xml", "an XML page, probably a server's error message; download it again"},
    Signature{"<", "an HTML page, probably an error or a login page; download it again"},
    Signature{"{", "JSON text, perhaps a server's error message"}};

constexpr std::array binary_signatures{
    Signature{"\x1f\x8b", "compressed with gzip; unpack it first"},
    Signature{"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it first"},
    Signature{"\xfd\x37zXZ", "compressed with xz; unpack it first"},
    Signature{"\x89HDF", "an HDF5 file, which can't be read"},
    Signature{"GGUF", "a GGUF file, which can't be read"},
    Signature{"\x93NUMPY", "a NumPy file, which can't be read"},
    Signature{"CKPT", "one file of a libckpt checkpoint; give the whole folder"},
    Signature{"\x80", "a plain pickle, not a file from torch.save"},
    Signature{"\0\0\0\0\0\0\0\0"sv, "zeros at its start; a download or a copy may not have finished"}};

// torch.save once wrote a tar archive that begins with one of these members. Before each, Python's tarfile
// may put an extended header and its block of text.
bool is_torch_tar(ByteSource& archive) {
  constexpr std::uint64_t block = 512, type_at = 156;
  const std::uint64_t start = archive.text(type_at, 1) == "x" && archive.size() >= 3 * block ? 2 * block : 0;
  const std::string field = archive.text(start, 16), name = field.substr(0, field.find('\0'));
  return name == "sys_info" || name == "pickle" || name == "tensors" || name == "storages";
}

std::string describe_content(std::string_view head, ByteSource& source) {
  const std::string_view text = trim(head.substr(head.starts_with("\xef\xbb\xbf") ? 3 : 0));
  for (const Signature& signature : text_signatures) {
    if (text.starts_with(signature.start)) return std::string(signature.description);
  }
  for (const Signature& signature : binary_signatures) {
    if (head.starts_with(signature.start)) return std::string(signature.description);
  }
  if (head.size() > 262 && head.substr(257, 5) == "ustar")
    return is_torch_tar(source) ? "in PyTorch's oldest format, a tar archive, which can't be read; open it "
                                  "with torch.load(weights_only=False) if you trust it, and save it again"
                                : "a tar archive; unpack it first";
  if (std::ranges::all_of(text, [](char it) { return (it >= ' ' && it <= '~') || it == '\n' || it == '\r'; }))
    return fmt::format("text, which begins \"{}\"",
                       text.substr(0, std::min<std::size_t>(text.find('\n'), 60)));
  return "in none of the formats of torch.save, safetensors and llm.c";
}

}  // namespace

ForeignFile parse_foreign_file(const Source& source) {
  const std::string head = source->text(0, std::min<std::uint64_t>(source->size(), 512));
  if (head.empty()) fail(ErrorCode::damaged, "it is empty");
  if (is_pt(head)) return parse_pt(source);
  if (is_llmc(head)) return parse_llmc(source);
  if (is_safetensors(head)) return parse_safetensors(source);
  if (head.size() < 32 && !std::ranges::all_of(head, [](char it) { return it >= '\n'; }))
    fail(ErrorCode::damaged, "it is truncated: there are only {} bytes", head.size());
  fail(ErrorCode::unsupported, "it is {}", describe_content(head, *source));
}

}  // namespace ckpt::internal
