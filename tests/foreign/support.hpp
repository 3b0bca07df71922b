#pragma once

#include <chrono>
#include <set>

#include "support/foreign_files.hpp"

using NameSet = std::set<std::string>;

inline NameSet visible_names(const fs::path& folder) {
  NameSet names;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (!entry.path().filename().native().starts_with('.')) names.insert(entry.path().filename());
  }
  return names;
}

inline void write_checkpoints(const fs::path& folder, const NameSet& names) {
  for (const std::string& name : names) write_text(folder / name, pt_file(0));
}

// A file of torch.save that has `entries` beside its weights.
inline std::string pt_file_with(ckpt::Map entries) {
  entries.set("model", ckpt::Map{{"w", ckpt::SavedTensor{0, ckpt::DType::uint8, {8}}}});
  std::string bytes;
  ckpt::internal::write_pt(
      entries,
      [](const auto&, std::uint64_t, std::span<std::byte> out) { std::ranges::fill(out, std::byte{}); },
      [&](ckpt::internal::ByteSpan part) { bytes += ckpt::internal::as_text(part); });
  return bytes;
}

// A file that has its full size and opens, but fails its checksum.
inline std::string pt_file_with_a_hole() {
  std::string bytes = pt_file(7);
  return bytes.replace(bytes.find(std::string(100, '\7')), 100, 100, '\0');
}

inline void write_trainer_folder(const fs::path& run, int step) {
  const fs::path folder = run / fmt::format("checkpoint-{}", step);
  write_checkpoints(
      folder, {"pytorch_model.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth", "rng_state_1.pth"});
  write_text(folder / "trainer_state.json", fmt::format(R"({{"global_step": {}}})", step));
}

inline void set_age(const fs::path& path, std::chrono::milliseconds age) {
  fs::last_write_time(path, fs::file_time_type::clock::now() - age);
}

inline ckpt::PruneReport prune_to_last(const fs::path& run, int count, const std::string& pattern = "") {
  return ckpt::Store(run, {}, pattern).prune({.overrides = {.keep_last = count}});
}
