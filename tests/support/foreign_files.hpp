#pragma once

#include <fmt/format.h>

#include <array>
#include <numeric>

#include "formats/pt/pt.hpp"
#include "support/basics.hpp"

// With one tensor of 1,000 bytes, each of them `fill`.
inline std::string pt_file(int fill, std::optional<double> loss = std::nullopt) {
  std::string bytes;
  ckpt::internal::write_pt(
      ckpt::Map{{"model", ckpt::Map{{"w", ckpt::SavedTensor{0, ckpt::DType::uint8, {1000}}}}},
                {"loss", loss ? ckpt::Value(*loss) : ckpt::Value()}},
      [&](const auto&, std::uint64_t, std::span<std::byte> out) {
        std::ranges::fill(out, static_cast<std::byte>(fill));
      },
      [&](ckpt::internal::ByteSpan part) { bytes += ckpt::internal::as_text(part); });
  return bytes;
}

template <typename Number>
std::string counting_up(std::size_t count) {
  std::vector<Number> numbers(count);
  std::iota(numbers.begin(), numbers.end(), Number{});
  return std::string(ckpt::internal::as_text(std::as_bytes(std::span(numbers))));
}

inline std::string llmc_header(const std::map<int, std::int32_t>& fields) {
  std::array<std::int32_t, 256> header{};
  for (const auto& [index, value] : fields) header.at(index) = value;
  return std::string(ckpt::internal::as_text(std::as_bytes(std::span(header))));
}

// 3 positions, 5 tokens padded to 8, 2 layers and 4 channels.
inline constexpr std::size_t llmc_parameters = 8 * 4 + 3 * 4 + 2 * (12 * 4 * 4 + 13 * 4) + 2 * 4;

inline std::string llmc_model(bool is_bfloat16 = false) {
  return llmc_header(
             {{0, 20240326}, {1, is_bfloat16 ? 5 : 3}, {2, 3}, {3, 5}, {4, 2}, {5, 1}, {6, 4}, {7, 8}}) +
         (is_bfloat16 ? counting_up<std::uint16_t>(llmc_parameters) : counting_up<float>(llmc_parameters));
}

inline std::string llmc_state(int step, int rank, int ranks, bool has_extras) {
  std::string bytes = llmc_header({{0, 20240527},
                                   {1, 1},
                                   {2, ranks},
                                   {3, rank},
                                   {4, has_extras},
                                   {5, has_extras},
                                   {10, step},
                                   {32, 77}}) +
                      counting_up<float>(llmc_parameters / ranks * (has_extras ? 3 : 2));
  if (!has_extras) return bytes;
  for (const std::uint64_t length : {3, 50}) {
    ckpt::internal::append_number(bytes, length);
    bytes += counting_up<std::int32_t>(length);
  }
  return bytes + std::string(2520, 'r');
}

// Names and contents, in the order in which llm.c writes them.
inline std::vector<std::pair<std::string, std::string>> llmc_checkpoint(int step) {
  return {{fmt::format("model_{:08}.bin", step), llmc_model()},
          {fmt::format("state_{:08}_00000.bin", step), llmc_state(step, 0, 2, true)},
          {fmt::format("state_{:08}_00001.bin", step), llmc_state(step, 1, 2, true)},
          {fmt::format("DONE_{:08}", step), ""}};
}
