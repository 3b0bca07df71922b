#include "store/refs.hpp"

#include <algorithm>

#include "formats/fail.hpp"
#include "formats/text/units.hpp"
#include "store/names.hpp"
#include "store/policy_file.hpp"

namespace ckpt::internal {
namespace {

const Item& best_of(const Catalog& catalog) {
  const Retention policy = read_policy(catalog.context());
  std::vector<const Item*> items;
  const std::vector<std::size_t> ranked = rank(catalog.candidates(policy, items), policy);
  if (ranked.empty()) {
    fail(ErrorCode::not_found, "no good checkpoint in {} has the metric '{}'",
         catalog.context().directory.native(), best_metric(policy));
  }
  return *items[ranked.front()];
}

// As the shell completes it: runs/gpt/step-00000100
const Item* at_path(const Catalog& catalog, const Path& path) {
  std::error_code ignored;
  const bool is_inside =
      std::filesystem::equivalent(path.parent_path(), catalog.context().directory, ignored);
  return is_inside ? catalog.named(path.filename().native()) : nullptr;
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

std::optional<std::int64_t> step_in_ref(const std::string& word) {
  const std::string_view digits = std::string_view(word).substr(word.starts_with("step-") ? 5 : 0);
  if (digits.empty() || digits.find_first_not_of("0123456789_") != std::string_view::npos)
    return std::nullopt;
  return parse_count(digits);
}

const Item* live_at_step(const Catalog& catalog, std::int64_t step) {
  const Item* found = nullptr;
  for (const Item& item : catalog.items()) {
    if (item.live && item.entry.step == step && (!found || item.is_sound() || !found->is_sound()))
      found = &item;
  }
  return found;
}

const Item& resolve(const Catalog& catalog, std::string_view ref) {
  const Context& context = catalog.context();
  std::string_view name = trim(ref);
  while (name.ends_with('/')) name.remove_suffix(1);
  const std::string word = lowercase(name);

  if (word == "latest") {
    const Item* latest = context.only.empty() ? catalog.latest() : catalog.named(context.only);
    if (!latest) fail(ErrorCode::not_found, "{} has no live checkpoint", context.directory.native());
    return *latest;
  }
  if (word == "best") return best_of(catalog);
  for (const Item* item : {catalog.named(name), catalog.named(word), at_path(catalog, name)}) {
    if (item) return *item;
  }
  if (const auto step = step_in_ref(word)) {
    if (const Item* item = live_at_step(catalog, *step)) return *item;
    fail_without_step(catalog, *step);
  }
  fail(ErrorCode::not_found, "{} has no checkpoint '{}'; give a step, an id, latest or best",
       context.directory.native(), ref);
}

}  // namespace ckpt::internal
