#include "convert/import_effects.hpp"

#include <fmt/ranges.h>

#include "base/names.hpp"
#include "formats/native/index.hpp"
#include "save/rules.hpp"
#include "state/tracked.hpp"
#include "store/open_checkpoint.hpp"
#include "store/policy_file.hpp"
#include "store/usual_layout.hpp"

namespace ckpt::internal {
namespace {

std::vector<std::string> parts_lacking(const Catalog& catalog, const Item& item, const Map& imported) {
  std::vector<std::string> lacking;
  try {
    const OpenCheckpoint checkpoint(catalog, item, 1);
    for (const auto& [key, part] : checkpoint.state()) {
      // No import has these, and a trainer resumes without them.
      const bool is_optional =
          key == Key(std::string(rng_name)) || key == Key(ranks_name) || is_imported_metadata(part);
      if (!is_optional && !imported.find(key)) lacking.push_back(to_string(key));
    }
  } catch (const Error&) {
    lacking = {"parts that can't be read just now"};
  }
  return lacking;
}

}  // namespace

std::vector<FullerCheckpoint> checkpoints_to_pin(const Catalog& catalog, const Map& imported) {
  std::vector<FullerCheckpoint> fuller;
  for (auto item = catalog.items().rbegin(); item != catalog.items().rend(); ++item) {
    if (!item->ours || !item->live || !(item->is_good() || item->entry.status == Status::damaged)) continue;
    const std::vector<std::string> lacking = parts_lacking(catalog, *item, imported);
    if (!item->pinned && !lacking.empty())
      fuller.push_back({item->name(), fmt::format("{}", fmt::join(lacking, ", "))});
    if (item->is_good()) break;
  }
  return fuller;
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
  for (const FullerCheckpoint& fuller : checkpoints_to_pin(catalog, imported)) {
    context.log.warn("{} would be pinned, because the import lacks its {}", fuller.id, fuller.parts);
    catalog.remember_pin(catalog.named(fuller.id)->sequence);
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
