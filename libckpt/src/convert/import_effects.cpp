#include "convert/import_effects.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/names.hpp"
#include "formats/native/index.hpp"
#include "save/rules.hpp"
#include "state/tracked.hpp"
#include "store/open_checkpoint.hpp"
#include "store/policy_file.hpp"
#include "store/usual_layout.hpp"

namespace ckpt::internal {

std::optional<FullerCheckpoint> checkpoint_to_pin(const Catalog& catalog, const Map& imported) {
  const auto& items = catalog.items();
  const auto newest = std::find_if(items.rbegin(), items.rend(),
                                   [](const Item& it) { return it.ours && it.live && it.is_good(); });
  if (newest == items.rend() || newest->pinned) return std::nullopt;
  std::vector<std::string> lacking;
  try {
    const OpenCheckpoint checkpoint(catalog, *newest, 1);
    for (const auto& [key, part] : checkpoint.state()) {
      // No import has these, and a trainer resumes without them.
      const bool is_optional =
          key == Key(std::string(rng_name)) || key == Key(ranks_name) || is_imported_metadata(part);
      if (!is_optional && !imported.find(key)) lacking.push_back(to_string(key));
    }
  } catch (const Error&) {
    lacking = {"parts that can't be read just now"};
  }
  if (lacking.empty()) return std::nullopt;
  return FullerCheckpoint{newest->name(), fmt::format("{}", fmt::join(lacking, ", "))};
}

CheckpointInfo foresee_import(const Context& context, const Map& imported, const Metadata& metadata,
                              std::uint64_t bytes) {
  check_counts(metadata.at);
  const bool exists = context.fs->status(context.directory).has_value();
  const Retention policy = read_policy(context);
  CheckpointInfo info{.step = metadata.at.step,
                      .metadata = classified(metadata, policy.major_every.value_or(0), context.now()),
                      .tensor_bytes = bytes,
                      .live = true};
  for (int attempt = 1; info.id.empty() || context.fs->status(info.path); ++attempt) {
    info.id = folder_name(info.step, attempt);
    info.path = context.directory / info.id;
  }
  if (!exists) return info;

  Catalog catalog(context);
  if (const Item* latest = catalog.latest()) {
    check_order(metadata.at, latest->entry.step, context.directory, "roll back first");
    info.parent = latest->name();
  }
  if (const auto fuller = checkpoint_to_pin(catalog, imported)) {
    context.log.warn("{} would be pinned, because the import lacks its {}", fuller->id, fuller->parts);
    catalog.remember_pin(catalog.named(fuller->id)->sequence);
  }
  std::vector<const Item*> items;
  std::vector<Candidate> candidates = catalog.candidates(policy, items);
  const Metadata& added = *info.metadata;
  candidates.push_back({.step = info.step,
                        .kind = added.kind,
                        .timestamp = added.timestamp,
                        .bytes = bytes,
                        .good = added.finite,
                        .score = score_of(added, policy)});
  const Verdict verdict = decide(candidates, policy, context.now());
  for (std::size_t position = 0; position < items.size(); ++position) {
    if (!keeps(verdict.reasons[position]))
      context.log.warn("{} would be deleted: {}", items[position]->name(),
                       explain(verdict.reasons[position], policy));
  }
  return info;
}

}  // namespace ckpt::internal
