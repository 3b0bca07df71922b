#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "ckpt/retention.hpp"

namespace model {

// Catch2's assertions are for one thread, and would not print the actions that led to a failure.
inline void require(bool holds, const std::string& otherwise) {
  if (!holds) throw std::logic_error(otherwise);
}

// Damage that the test has done to one file of a checkpoint, and can take back.
struct Harm {
  enum class Kind { flipped, shortened, missing };

  Kind kind = Kind::flipped;
  std::int64_t serial = 0;  // Checkpoints that share the file have a Harm each, with the same serial.
  std::string file{};
  std::string original{};
  bool is_a_day_old = false;
};

// What the test knows of one checkpoint.
struct Saved {
  std::int64_t serial = 0;  // No two states have the same one, and all their bits follow from it.
  std::int64_t step = 0;
  int ranks = 1;
  bool major = false;
  bool weights_only = false;
  std::optional<double> score{};

  std::int64_t previous = 0;  // The serial of the one before it on its line, or 0.
  std::string id{};           // It is empty if the checkpoint was deleted before the test could list it.
  std::vector<std::string> files{};
  bool pinned = false;
  bool gone = false;
  bool was_read = false;
  std::optional<Harm> harm{};
  bool may_be_on_record = false;  // A bit was flipped, and no verify has found it whole since.

  bool is_whole() const { return !gone && !harm; }
  bool is_flipped() const { return harm && harm->kind == Harm::Kind::flipped; }
  bool lacks_bytes() const { return harm && !is_flipped(); }
  bool lacks_manifest() const { return lacks_bytes() && harm->file == "manifest.json"; }
  bool must_resume() const { return is_whole() && !may_be_on_record && !weights_only; }
  std::string name() const { return "#" + std::to_string(serial) + " (step " + std::to_string(step) + ")"; }
};

// The promises of the manual, written down with none of the library's code. It touches no file.
struct Model {
  Saved* find(std::int64_t serial) {
    const auto found = std::ranges::find(saved, serial, &Saved::serial);
    return found == saved.end() ? nullptr : &*found;
  }

  void add(Saved it) {
    it.previous = head;
    head = it.serial;
    saved.push_back(std::move(it));
  }

  // Returns what is left of the line that ends at `last`, newest first.
  std::vector<Saved*> line_to(std::int64_t last) {
    std::vector<Saved*> line;
    for (Saved* it = find(last); it; it = find(it->previous)) {
      if (!it->gone) line.push_back(it);
    }
    return line;
  }
  std::vector<Saved*> live() { return line_to(head); }

  // Returns why `it` may not be deleted, or an empty text.
  std::string promise_for(const Saved& it) {
    if (it.pinned) return "pinned";
    if (it.is_flipped()) return "";
    // After a day, nothing tells a folder with no manifest from what a dead writer has left.
    if (it.lacks_manifest() && it.harm->kind == Harm::Kind::missing && it.harm->is_a_day_old) return "";
    if (std::string promise = promise_on_live_line(it); !promise.empty()) return promise;
    if (it.lacks_bytes()) return it.harm->is_a_day_old ? "" : "short of bytes for less than a day";
    const bool keeps_abandoned = !policy.max_bytes && !policy.keep_abandoned_for;
    return keeps_abandoned && std::ranges::count(live(), &it) == 0 ? "just rolled back" : "";
  }

  std::vector<Saved> saved;
  std::int64_t head = 0;                 // The serial of the last checkpoint on the live line, or 0.
  std::vector<std::int64_t> undo_heads;  // For each rollback that can be undone, the head before it.
  ckpt::Retention policy;

 private:
  bool is_major(const Saved& it) const {
    return it.major || (policy.major_every && it.step % *policy.major_every == 0);
  }

  // A damaged rival takes a place here, though not in the library, which can only make it keep more.
  std::string promise_on_live_line(const Saved& it) {
    const std::vector<Saved*> line = live();
    const auto place = std::ranges::find(line, &it);
    if (place == line.end()) return "";
    const auto newer_majors =
        std::count_if(line.begin(), place, [&](Saved* other) { return is_major(*other); });
    if (is_major(it) && (!policy.keep_major || newer_majors < *policy.keep_major)) return "major";
    const auto is_better = [&](Saved* other) { return other->score && other->score < it.score; };
    if (it.score && std::ranges::count_if(line, is_better) < policy.keep_best.value_or(0)) return "best";
    const bool is_newest = std::all_of(line.begin(), place, std::mem_fn(&Saved::lacks_bytes));
    return is_newest && it.is_whole() ? "the newest whole one" : "";
  }
};

}  // namespace model
