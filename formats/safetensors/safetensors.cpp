#include "formats/safetensors/safetensors.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>

#include "formats/fail.hpp"
#include "formats/foreign/loose_json.hpp"
#include "formats/native/sealed_json.hpp"
#include "formats/text/escape.hpp"
#include "formats/text/units.hpp"
#include "formats/tree/layout.hpp"

namespace ckpt::internal {
namespace {

constexpr std::uint64_t max_header_bytes = 100'000'000;
constexpr const char* metadata_key = "__metadata__";

using TypeName = std::pair<std::string_view, DType>;
constexpr std::array<TypeName, 20> type_names{{{"BOOL", DType::boolean},
                                               {"U8", DType::uint8},
                                               {"I8", DType::int8},
                                               {"U16", DType::uint16},
                                               {"I16", DType::int16},
                                               {"U32", DType::uint32},
                                               {"I32", DType::int32},
                                               {"U64", DType::uint64},
                                               {"I64", DType::int64},
                                               {"F16", DType::float16},
                                               {"BF16", DType::bfloat16},
                                               {"F32", DType::float32},
                                               {"F64", DType::float64},
                                               {"C64", DType::complex64},
                                               {"F8_E5M2", DType::float8_e5m2},
                                               {"F8_E4M3", DType::float8_e4m3fn},
                                               {"F8_E5M2FNUZ", DType::float8_e5m2fnuz},
                                               {"F8_E4M3FNUZ", DType::float8_e4m3fnuz},
                                               {"F8_E8M0", DType::float8_e8m0fnu},
                                               {"F4", DType::float4_e2m1fn_x2}}};

struct Extent {
  std::uint64_t begin;
  std::uint64_t end;
  auto operator<=>(const Extent&) const = default;
};

Shape numbers_in(const Value& list) {
  Shape numbers;
  for (const Value& item : list.as<List>()) numbers.push_back(item.as<std::int64_t>());
  return numbers;
}

Value parse_tensor(const Map& entry, const Source& data, std::vector<Extent>& extents, ForeignFile& file) {
  const auto& type = entry.at("dtype").as<std::string>();
  Shape shape = numbers_in(entry.at("shape"));
  const Shape offsets = numbers_in(entry.at("data_offsets"));
  if (offsets.size() != 2 || offsets[0] < 0 || offsets[1] < offsets[0] ||
      !checked_byte_size(DType::uint8, shape))
    fail(ErrorCode::damaged, "its shape or its offsets are impossible");
  const Extent extent = extents.emplace_back(
      Extent{static_cast<std::uint64_t>(offsets[0]), static_cast<std::uint64_t>(offsets[1])});
  const std::uint64_t bytes = extent.end - extent.begin;
  const Source storage = part_of(data, extent.begin, bytes);
  const auto known = std::ranges::find(type_names, type, &TypeName::first);
  const std::uint64_t bits = type == "F4" ? 4 : type == "F6_E2M3" || type == "F6_E3M2" ? 6 : 0;
  if (known == type_names.end() && bits == 0) fail(ErrorCode::unsupported, "the dtype {} is unknown", type);
  if (element_count(shape) * (bits > 0 ? bits : 8 * size_of(known->second)) != 8 * bytes)
    fail(ErrorCode::damaged, "{} bytes do not fit its dtype and shape", bytes);
  if (bits == 0) return file.add({storage, known->second, shape});
  if (bits == 4 && !shape.empty() && shape.back() % 2 == 0) {  // in PyTorch, an element is a pair of these
    shape.back() /= 2;
    return file.add({storage, known->second, shape});
  }
  return Tagged("safetensors." + type,
                Map{{"shape", entry.at("shape")},
                    {"bytes", file.add({storage, DType::uint8, {static_cast<std::int64_t>(bytes)}})}});
}

std::string header_entry(const std::string& name, const SavedTensor& tensor, std::uint64_t offset) {
  const auto known = std::ranges::find(type_names, tensor.dtype, &TypeName::second);
  Shape shape = tensor.shape;
  const bool is_paired = tensor.dtype == DType::float4_e2m1fn_x2;
  if (known == type_names.end() || (is_paired && shape.empty()))
    fail(ErrorCode::unsupported, "{} is {}, which safetensors can't hold; export to .pt", name,
         describe(tensor));
  if (is_paired) shape.back() *= 2;
  return fmt::format(R"({}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", dump(name), known->first,
                     fmt::join(shape, ","), offset, offset + byte_size(tensor.dtype, tensor.shape));
}

}  // namespace

bool is_safetensors(std::string_view head) {
  using namespace std::string_view_literals;
  return head.size() > 8 && head.substr(5, 3) == "\0\0\0"sv && trim(head.substr(8)).starts_with('{');
}

ForeignFile parse_safetensors(const Source& source) {
  const auto header_bytes = source->number<std::uint64_t>(0);
  if (header_bytes > max_header_bytes)
    fail(ErrorCode::damaged, "its header claims {} bytes; the limit is {}", header_bytes, max_header_bytes);
  const Value header = parse_loose_json(source->text(8, header_bytes));
  const Source data = part_of(source, 8 + header_bytes, source->size() - 8 - header_bytes);
  ForeignFile file;
  file.format = "safetensors";
  Map tensors;
  std::vector<Extent> extents;
  for (const auto& [key, entry] : header.as<Map>()) {
    if (key == Key(metadata_key)) {
      file.config = entry;
      continue;
    }
    try {
      tensors.set(key, parse_tensor(entry.as<Map>(), data, extents, file));
    } catch (const Error& error) {
      fail(error.code() == ErrorCode::mismatch ? ErrorCode::damaged : error.code(), "the tensor {}: {}",
           to_string(key), error.what());
    }
  }
  extents.push_back({data->size(), data->size()});
  std::ranges::sort(extents);
  std::uint64_t covered = 0;
  for (const Extent& extent : extents) {
    if (std::exchange(covered, extent.end) != extent.begin)
      fail(ErrorCode::damaged, "its tensors overlap or leave a gap before byte {} of the data", extent.begin);
  }
  file.root = std::move(tensors);
  return file;
}

void write_safetensors(std::vector<std::pair<std::string, SavedTensor>> tensors,
                       const std::map<std::string, std::string>& metadata, const ReadTensor& read,
                       const Sink& sink) {
  // Writing the widest element types first keeps every tensor aligned.
  std::ranges::stable_sort(tensors, std::greater(), [](const auto& it) { return size_of(it.second.dtype); });
  std::string header = fmt::format(R"({{"{}":{})", metadata_key, dump(metadata, -1));
  std::set<std::string_view> names{metadata_key};
  std::uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    if (!names.insert(name).second || !is_utf8(name))
      fail(ErrorCode::unsupported,
           "safetensors can't hold the name '{}', which is taken or is not UTF-8; export to .pt", name);
    header += "," + header_entry(name, tensor, offset);
    offset += byte_size(tensor.dtype, tensor.shape);
  }
  header += "}";
  header.append(-header.size() % 8, ' ');
  if (header.size() > max_header_bytes)
    fail(ErrorCode::unsupported, "there are too many tensors for one safetensors file");
  std::string length;
  append_number<std::uint64_t>(length, header.size());
  sink(bytes_of(length + header));
  Bytes buffer;
  for (const auto& [name, tensor] : tensors) stream_tensor(tensor, read, buffer, sink);
}

}  // namespace ckpt::internal
