#include "store/native_backend.hpp"

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/names.hpp"
#include "base/parallel.hpp"
#include "formats/fail.hpp"
#include "store/annotate.hpp"
#include "store/open_checkpoint.hpp"
#include "store/prune.hpp"
#include "store/repair.hpp"
#include "store/resolve.hpp"
#include "store/rollback.hpp"
#include "store/state.hpp"
#include "store/verify.hpp"

namespace ckpt::internal {
namespace {

// "latest" and "best" change while a trainer runs, so the reference is resolved again if its checkpoint has
// just been pruned.
template <typename Action>
auto retry_if_pruned(const Context& context, std::string_view ref, Action action) {
  constexpr int attempts = 10;
  for (int attempt = 1;; ++attempt) {
    Catalog catalog = catalog_for_reading(context);
    const Item& item = resolve(catalog, ref);
    try {
      return action(catalog, item);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::not_found || attempt == attempts) throw;
    }
  }
}

class NativeBackend final : public Backend {
 public:
  using Backend::Backend;

  std::vector<CheckpointInfo> list(bool all) const override {
    const Catalog catalog = catalog_for_reading(context);
    std::vector<CheckpointInfo> infos;
    infos.reserve(catalog.items().size());
    DiskUse use;
    for (const Item& item : catalog.items()) {
      if (context.only.empty() ? all || item.live : item.name() == context.only)
        infos.emplace_back(catalog.info(item)).shared_bytes = use.add(item.entry.shared);
    }
    mark_best(catalog, infos);
    return infos;
  }

  CheckpointInfo find(std::string_view ref) const override {
    const Catalog catalog = catalog_for_reading(context);
    return catalog.info(resolve(catalog, ref));
  }

  Checkpoint open(std::string_view ref) const override {
    return retry_if_pruned(context, ref, [](const Catalog& catalog, const Item& item) {
      return with_context(item.name(), [&] {
        return Contents::to_checkpoint(std::make_shared<OpenCheckpoint>(catalog, item, worker_count()));
      });
    });
  }

  RunStatus status() const override { return status_of(catalog_for_reading(context)); }

  Liveness liveness(std::chrono::seconds stall_timeout) const override {
    return judge_liveness(context, stall_timeout);
  }

  Survey survey(std::chrono::seconds stall_timeout) const override {
    return survey_directory(context, stall_timeout).second;
  }

  std::vector<CheckpointInfo> verify(std::optional<std::string_view> ref) const override {
    if (ref || !context.only.empty()) {
      return retry_if_pruned(context, ref.value_or("latest"), [](Catalog& catalog, const Item& item) {
        if (!item.entry.is_committed())
          fail(ErrorCode::invalid_state, "{} is incomplete: {}", item.name(), item.entry.problem);
        return with_context(std::string(item.name()), [&] { return verify_with_linked(catalog, item); });
      });
    }
    std::string fault;
    Catalog catalog = catalog_for_reading(context, &fault);
    std::vector<CheckpointInfo> infos;
    for (const Item& item : std::vector(catalog.items())) {
      try {
        infos.push_back(verify_and_record(catalog, item));
      } catch (const Error& error) {
        if (error.code() != ErrorCode::not_found) throw;  // It was pruned after the scan.
      }
    }
    if (!fault.empty() && context.fs->status(context.directory / state_name)) {
      infos.push_back({.id = std::string(state_name),
                       .path = context.directory / state_name,
                       .status = Status::damaged,
                       .problem = fault});
    }
    return infos;
  }

  PruneReport prune(const PruneOptions& options) const override {
    Catalog catalog(context);
    return internal::prune(catalog, options);
  }

  RollbackReport rollback(std::string_view ref, bool dry_run) const override {
    return internal::rollback(context, ref, dry_run);
  }
  RollbackReport undo_rollback(bool dry_run) const override {
    return internal::undo_rollback(context, dry_run);
  }

  CheckpointInfo set_pinned(std::string_view ref, bool pinned) const override {
    if (!pinned) {
      Catalog catalog(context);
      return internal::set_pinned(catalog, std::string(resolve(catalog, ref).name()), false);
    }
    return retry_if_pruned(context, ref, [](Catalog& catalog, const Item& item) {
      return internal::set_pinned(catalog, std::string(item.name()), true);
    });
  }

  // This does not retry with another checkpoint, because a score belongs to the one that it was measured on.
  CheckpointInfo record(std::string_view ref, const Metrics& metrics) const override {
    Catalog catalog(context);
    return record_metrics(catalog, std::string(resolve(catalog, ref).name()), metrics);
  }
};

}  // namespace

std::shared_ptr<Backend> native_backend(Context located) {
  return std::make_shared<NativeBackend>(std::move(located));
}

}  // namespace ckpt::internal
