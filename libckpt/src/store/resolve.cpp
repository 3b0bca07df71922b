#include "store/resolve.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <vector>

#include "formats/fail.hpp"
#include "retention/decide.hpp"
#include "store/policy_file.hpp"
#include "store/reference.hpp"

namespace ckpt::internal {
namespace {

const Item* select_live(const Catalog& catalog, const Reference& ref, const Retention& policy) {
  std::vector<const Item*> items;
  std::vector<Candidate> line;
  for (const Item& item : catalog.items()) {
    if (!item.live) continue;
    items.push_back(&item);
    line.push_back(item.to_candidate(policy));
  }
  const Item* found = nullptr;
  for (const std::size_t position : ref.select(line, policy)) {
    if (!found || items[position]->is_sound() || !found->is_sound()) found = items[position];
  }
  return found;
}

// A step's number means the weights that were trained, and not those that were swapped in for an evaluation.
const Item* select_trained(const Catalog& catalog, const Reference& ref, const Retention& policy) {
  const Item* found = select_live(catalog, ref, policy);
  return found && !ref.is_best() ? &trained_twin(catalog, *found) : found;
}

// A shell completes a checkpoint to its path, as in runs/gpt/step-00000100.
const Item* at_path(const Catalog& catalog, const Path& path) {
  const Context& context = catalog.context();
  const bool is_inside = is_same_file(*context.fs, path.parent_path(), context.directory);
  return is_inside ? catalog.named(path.filename().native()) : nullptr;
}

const Item* named(const Catalog& catalog, const Reference& ref) {
  if (const Item* item = catalog.named(ref.name())) return item;
  if (const Item* item = catalog.named(ref.lowercase_name())) return item;
  return at_path(catalog, ref.name());
}

[[noreturn]] void fail_without_step(const Catalog& catalog, std::int64_t step) {
  const std::string& directory = catalog.context().directory.native();
  const Item* nearest = nullptr;
  for (const Item& item : catalog.items()) {
    if (item.entry.step == step && item.entry.is_committed()) {
      fail(ErrorCode::not_found,
           "step {} is not on the live line of {}; to name that checkpoint, use its id, {}", step, directory,
           item.name());
    }
    if (item.live && (!nearest || std::abs(item.entry.step - step) < std::abs(nearest->entry.step - step)))
      nearest = &item;
  }
  fail(ErrorCode::not_found, "{} has no checkpoint at step {}{}", directory, step,
       nearest ? fmt::format("; the nearest is at step {}", nearest->entry.step) : "");
}

}  // namespace

const Item& trained_twin(const Catalog& catalog, const Item& item) {
  if (!item.metadata() || !item.metadata()->mid_step) return item;
  const auto twin = std::find_if(catalog.items().rbegin(), catalog.items().rend(), [&](const Item& it) {
    return it.live && it.entry.step == item.entry.step && it.is_good() && !it.metadata()->mid_step;
  });
  return twin == catalog.items().rend() ? item : *twin;
}

const Item* live_at_step(const Catalog& catalog, std::int64_t step) {
  return select_live(catalog, Reference(std::to_string(step)), {});
}

const Item& resolve(const Catalog& catalog, std::string_view text) {
  const Context& context = catalog.context();
  const Reference ref(text);
  const Retention policy = ref.is_best() ? read_policy(context) : Retention{};
  const Item* item = ref.is_latest() || ref.is_best() ? nullptr : named(catalog, ref);
  if (!item)
    item = ref.is_latest() && !context.only.empty() ? catalog.named(context.only)
                                                    : select_trained(catalog, ref, policy);
  if (item) return *item;

  if (ref.is_latest()) fail(ErrorCode::not_found, "{} has no live checkpoint", context.directory.native());
  if (ref.is_best())
    fail(ErrorCode::not_found, "no good checkpoint in {} has the metric '{}'", context.directory.native(),
         best_metric(policy));
  if (const auto step = ref.step()) fail_without_step(catalog, *step);
  ref.fail_not_found(context.directory);
}

}  // namespace ckpt::internal
