#include "store/membership.hpp"

#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <utility>

#include "formats/native/hash.hpp"

namespace ckpt::internal {
namespace {

// Returns the copied-in checkpoints by folder if they all belong to one line, so that a store can start from
// them. Otherwise the result is empty.
std::map<std::string, Identity> one_line_of(const std::vector<Item>& items) {
  std::vector<const Entry*> copies;
  for (const Item& item : items) {
    if (item.entry.is_committed() && item.entry.identity()) copies.push_back(&item.entry);
  }
  // The newest comes first. If two folders have the same identity, the one with the original name is used.
  std::ranges::sort(copies, {}, [](const Entry* it) {
    return std::tuple(-it->identity()->sequence, it->is_symlink, it->identity()->id != it->name);
  });
  std::set<std::string> stores;
  std::map<std::string, Identity> line;
  const Identity* previous = nullptr;
  for (const Entry* copy : copies) {
    const Identity& identity = *copy->identity();
    if (previous && *previous == identity) continue;
    if (previous && (!stores.contains(identity.store) || previous->sequence == identity.sequence)) return {};
    stores.insert(identity.store);
    if (copy->manifest)
      stores.insert(copy->manifest->earlier_stores.begin(), copy->manifest->earlier_stores.end());
    line[copy->name] = identity;
    previous = &identity;
  }
  return line;
}

}  // namespace

bool is_native(const StoreState& state, const Entry& entry) {
  const Identity* identity = entry.identity();
  if (!identity || identity->store != state.store || identity->id != entry.name) return false;
  // The writer must match too, because a copy of the whole store has the same store id but other trainers.
  const auto next_writer = state.writers.upper_bound(identity->sequence);
  return next_writer != state.writers.begin() && std::prev(next_writer)->second == identity->writer;
}

bool belongs_to(const StoreState& state, const Entry& entry) {
  if (is_native(state, entry)) return true;
  const auto adopted = state.adopted.find(entry.name);
  return entry.identity() && adopted != state.adopted.end() && adopted->second == *entry.identity();
}

// The directory's inode tells it from a copy at the same path on another machine.
std::string directory_token(const Context& context) {
  const std::uint64_t inode = context.fs->status(context.directory).value_or(FileStatus{}).inode;
  const std::string place = fmt::format("{} {}", context.fs->resolve(context.directory).native(), inode);
  return to_hex(checksum_of(bytes_of(place)));
}

void adopt_copies(const std::vector<Item>& items, StoreState& state) {
  if (state.is_mirrored) return;  // Its history may all be in the mirror.
  const auto is_history = [&](const Item& it) {
    return it.entry.is_committed() && is_native(state, it.entry);
  };
  if (std::ranges::any_of(items, is_history)) return;
  auto line = one_line_of(items);
  if (line.empty()) return;
  std::set<std::string> known{state.store};
  for (const auto& [folder, identity] : state.adopted) known.insert(identity.store);
  // Pins, rollbacks and damage records are dropped for copies from an unrelated store, because they refer to
  // sequence numbers, which mean nothing on another line.
  if (std::ranges::none_of(line, [&](const auto& it) { return known.contains(it.second.store); })) {
    state = {.store = state.store, .writers = state.writers, .trainer_policy = state.trainer_policy};
  }
  state.adopted = std::move(line);
}

}  // namespace ckpt::internal
