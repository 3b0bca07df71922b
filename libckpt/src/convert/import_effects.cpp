#include "convert/import_effects.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "base/names.hpp"
#include "formats/native/index.hpp"
#include "formats/tree/walk.hpp"
#include "save/rules.hpp"
#include "state/tracked.hpp"
#include "store/locks.hpp"
#include "store/open_checkpoint.hpp"
#include "store/policy_file.hpp"
#include "store/rebuild.hpp"
#include "store/state_check.hpp"
#include "store/usual_layout.hpp"

namespace ckpt::internal {
namespace {

// A resume ignores what DistributedDataParallel and torch.compile add to a tensor's name.
std::string without_wrappers(std::string path) {
  for (const std::string_view wrapper : {".module.", "._orig_mod."}) {
    for (std::size_t at = 0; (at = path.find(wrapper, at)) != std::string::npos;)
      path.erase(at, wrapper.size() - 1);
  }
  return path;
}

// Tools strip a part by setting it to None or to an empty dictionary.
bool is_blank(const Value& part) {
  if (const auto* tagged = part.get_if<Tagged>()) return is_blank(tagged->value());
  bool has_child = false;
  const bool is_container = for_each_child(part, [&](const std::string&, const Value&) { has_child = true; });
  return is_container ? !has_child : part.is_none();
}

// Finds what a checkpoint has and an import does not.
class Comparison {
 public:
  explicit Comparison(const Map& imported) : imported_(imported) {
    for (const auto& [key, part] : imported) {
      for_each_leaf(part, to_string(key), [&](const std::string& path, const Value& leaf) {
        if (!leaf.is_none()) leaves_.emplace(without_wrappers(path), leaf);
      });
    }
  }

  // Returns the part's name if the import lacks all of it, and otherwise the first tensor that it lacks.
  std::optional<std::string> lack_in(const Key& key, const Value& part) const {
    // Only an import of our own checkpoints has generators, and a trainer resumes without them.
    if (key == Key(std::string(rng_name)) || is_kept_for_export(part)) return std::nullopt;
    if (key == Key(ranks_name)) return lack_in_other_ranks(part);
    const Value* ours = imported_.find(key);
    if (!ours || (is_blank(*ours) && !is_blank(part))) return to_string(key);
    std::vector<std::pair<std::string, SavedTensor>> missing;
    std::set<std::size_t> present;  // A tied tensor needs to be there under only one of its names.
    for_each_leaf(part, to_string(key), [&](const std::string& path, const Value& leaf) {
      const auto* tensor = leaf.get_if<SavedTensor>();
      if (!tensor) return;
      if (has(path, *tensor)) {
        present.insert(tensor->id);
      } else {
        missing.emplace_back(path, *tensor);
      }
    });
    for (const auto& [path, tensor] : missing) {
      if (!present.contains(tensor.id)) return fmt::format("{} ({})", path, describe(tensor));
    }
    return std::nullopt;
  }

 private:
  // A copy in lower precision does not count. A plain number does, as older optimizers store their step so.
  bool has(const std::string& path, const SavedTensor& tensor) const {
    const auto found = leaves_.find(without_wrappers(path));
    if (found == leaves_.end()) return false;
    const auto* view = found->second.get_if<TensorView>();
    return view ? view->shape == tensor.shape && size_of(view->dtype) >= size_of(tensor.dtype)
                : tensor.shape.empty();
  }

  std::optional<std::string> lack_in_other_ranks(const Value& ranks) const {
    bool lacks_any = false;
    for_each_leaf(ranks, ranks_name, [&](const std::string& path, const Value& leaf) {
      // The path is "ranks", then the rank, and then the part's name.
      const std::string in_rank = path.substr(path.find('.', path.find('.') + 1) + 1) + ".";
      if (!in_rank.starts_with(fmt::format("{}.", rng_name)) && !leaf.is_none())
        lacks_any |= !leaves_.contains(without_wrappers(path));
    });
    return lacks_any ? std::optional<std::string>("per-rank state") : std::nullopt;
  }

  const Map& imported_;
  std::map<std::string, Value> leaves_;
};

std::vector<std::string> parts_lacking(const Catalog& catalog, const Item& item,
                                       const Comparison& comparison) {
  std::vector<std::string> lacking;
  try {
    const OpenCheckpoint checkpoint(catalog, item, 1);
    for (const auto& [key, part] : checkpoint.state()) {
      if (auto lack = comparison.lack_in(key, part)) lacking.push_back(std::move(*lack));
    }
  } catch (const Error&) {
    lacking = {"parts that can't be read just now"};
  }
  return lacking;
}

// Makes the checks of a writer that opens the run, but changes nothing.
void open_as_writer_would(Catalog& catalog) {
  const Context& context = catalog.context();
  const bool has_lock_file = context.fs->status(context.directory / store_lock_name).has_value();
  const Lock lock = has_lock_file ? lock_store(context) : Lock();
  lock_writer(context, false);
  catalog.reload_state();
  if (is_state_lost(catalog)) {
    catalog.assume_state(rebuild_state(catalog, std::nullopt).state);
  } else {
    check_state_is_current(catalog);
  }
}

// Returns the policy that the import would prune by. An import recreates a missing ckpt.toml from the last
// trainer's options, and prunes nothing if the file is not valid.
Retention policy_of_import(const Catalog& catalog) {
  const Context& context = catalog.context();
  try {
    if (must_wait_for_policy(catalog)) return {};
    if (has_policy_file(context)) return read_policy(context);
    return from_settings(catalog.state().trainer_policy.value_or(Settings{}));
  } catch (const Error& error) {
    context.log.warn("nothing would be pruned: {}", error.what());
    return {};
  }
}

CheckpointInfo checkpoint_to_add(const Context& context, const Metadata& metadata, std::uint64_t bytes,
                                 const Retention& policy) {
  CheckpointInfo info{.step = metadata.at.step,
                      .metadata = classified(metadata, policy.major_every.value_or(0), context.now()),
                      .tensor_bytes = bytes,
                      .live = true};
  for (int attempt = 1; info.id.empty() || context.fs->status(info.path); ++attempt) {
    info.id = folder_name(info.step, attempt);
    info.path = context.directory / info.id;
  }
  return info;
}

}  // namespace

std::vector<FullerCheckpoint> checkpoints_to_pin(const Catalog& catalog, const Map& imported) {
  const Comparison comparison(imported);
  std::vector<FullerCheckpoint> fuller;
  for (auto item = catalog.items().rbegin(); item != catalog.items().rend(); ++item) {
    if (!item->ours || !item->live || !(item->is_good() || item->entry.status == Status::damaged)) continue;
    const std::vector<std::string> lacking = parts_lacking(catalog, *item, comparison);
    if (!item->pinned && !lacking.empty())
      fuller.push_back({item->name(), fmt::format("{}", fmt::join(lacking, ", "))});
    if (item->is_good() && is_resume_point(*item->metadata())) break;
  }
  return fuller;
}

ImportReport preview_import(const Context& context, const Map& imported, const Metadata& metadata,
                            std::uint64_t bytes) {
  check_counts(metadata.at);
  if (!context.fs->status(context.directory)) return {checkpoint_to_add(context, metadata, bytes, {})};

  Catalog catalog(context);
  open_as_writer_would(catalog);
  const Retention policy = policy_of_import(catalog);
  ImportReport report{checkpoint_to_add(context, metadata, bytes, policy)};
  CheckpointInfo& info = report.added;
  if (const Item* latest = catalog.latest()) {
    check_order(metadata.at, latest->entry.step, context.directory, "roll back first");
    info.parent = latest->name();
  }
  for (const FullerCheckpoint& fuller : checkpoints_to_pin(catalog, imported)) {
    context.log.warn("{} would be pinned, because the import lacks its {}", fuller.id, fuller.parts);
    catalog.remember_pin(catalog.named(fuller.id)->sequence);
    report.pinned.push_back(fuller.id);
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
    if (keeps(verdict.reasons[position])) continue;
    context.log.warn("{} would be deleted: {}", items[position]->name(),
                     explain(verdict.reasons[position], policy));
    report.deleted.push_back(items[position]->name());
  }
  return report;
}

}  // namespace ckpt::internal
