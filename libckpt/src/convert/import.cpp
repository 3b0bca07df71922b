#include "convert/import.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <iterator>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/context.hpp"
#include "ckpt/convert.hpp"
#include "convert/import_effects.hpp"
#include "convert/progress.hpp"
#include "formats/fail.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"
#include "save/save_once.hpp"
#include "store/annotate.hpp"
#include "store/usual_layout.hpp"

namespace ckpt {

using namespace internal;

namespace {

// Presents saved tensors as the memory of a device, so that a save streams them as it would from a GPU. The
// addresses are made up, and only identify a tensor and an offset in it.
class FileDevice final : public Device, public std::enable_shared_from_this<FileDevice> {
 public:
  Value views_of(const Value& tree, Contents& contents) {
    std::map<std::size_t, std::uintptr_t> addresses;
    return map_leaves(tree, "", [&](const std::string& /*path*/, const Value& leaf) -> Value {
      const auto* tensor = leaf.get_if<SavedTensor>();
      if (!tensor) return leaf;
      const auto [address, is_new] = addresses.try_emplace(tensor->id, next_address_);
      if (is_new) {
        tensors_.emplace(next_address_, std::pair(&contents, *tensor));
        next_address_ += byte_size(tensor->dtype, tensor->shape) + 1;
      }
      void* data =
          reinterpret_cast<void*>(address->second);  // NOLINT(performance-no-int-to-ptr): not followed
      return TensorView{data, tensor->dtype, tensor->shape, {}, shared_from_this()};
    });
  }

  std::uint64_t bytes() const { return next_address_ - 1 - tensors_.size(); }
  std::string name() const override { return "file"; }
  void synchronize() override {}

  void copy_to_host(void* host, const void* device, std::size_t bytes) override {
    const auto address = reinterpret_cast<std::uintptr_t>(device);
    const auto& [start, source] = *std::prev(tensors_.upper_bound(address));
    with_context(source.first->info.id, [&, first_byte = address - start, &from = source] {
      from.first->read(from.second, first_byte, {static_cast<std::byte*>(host), bytes});
    });
    tick(bytes);
  }

  void copy_to_device(void* /*device*/, const void* /*host*/, std::size_t /*bytes*/) override {
    fail(ErrorCode::invalid_state, "an import never writes to its source");
  }

  Tick tick;

 private:
  std::map<std::uintptr_t, std::pair<Contents*, SavedTensor>> tensors_;
  std::uintptr_t next_address_ = 1;
};

Value part_in(Contents& contents, const std::string& name) {
  const Map state = usual_layout(contents).state;
  if (const Value* part = state.find(name)) return *part;
  const bool is_bare = state.size() == 1 && !contents.state().find(state.begin()->first);
  if (is_bare && !is_imported_metadata(state.begin()->second)) return state.begin()->second;
  return contents.state().size() == 1 && contents.state().find("value") ? contents.state().at("value")
                                                                        : contents.state();
}

std::int64_t step_to_import(const CheckpointInfo& info, const UsualLayout& layout, const Log& log) {
  if (layout.known.contains("step")) return layout.metadata.at.step;
  if (std::ranges::count(info.unknown, "step") > 0)
    fail(ErrorCode::invalid_argument,
         "neither the contents of {} nor its name tells the step; give it with --step", info.id);
  if (info.series.find("{step}") == std::string::npos)
    log.warn("{} states only its epoch, so that is taken as the step; give the real step with --step",
             info.id);
  return info.step;
}

// The pin comes before the commit, so that no prune, not even one after a crash, sees the import without it.
void save_beside_fuller_checkpoint(const Context& context, Publisher& publisher, const Map& state,
                                   const std::function<void()>& save, ImportReport& report) {
  const auto fuller =
      publisher.with_writer([&](StoreWriter& writer) { return checkpoints_to_pin(writer.catalog(), state); });
  const auto set_pin = [&](bool pinned) {
    for (const FullerCheckpoint& it : fuller)
      publisher.with_writer([&](StoreWriter& writer) { set_pinned(writer.catalog(), it.id, pinned); });
  };
  publisher.with_writer([&](StoreWriter& writer) {
    for (const Item& item : writer.catalog().items()) report.deleted.push_back(item.name());
  });
  set_pin(true);
  try {
    save();
  } catch (...) {
    set_pin(false);
    throw;
  }
  for (const FullerCheckpoint& it : fuller) {
    context.log.warn("{} is now pinned, because the import lacks its {}; `ckpt unpin` releases it", it.id,
                     it.parts);
    report.pinned.push_back(it.id);
  }
  publisher.with_writer([&](StoreWriter& writer) {
    std::erase_if(report.deleted,
                  [&](const std::string& id) { return writer.catalog().named(id) != nullptr; });
    writer.mark_finished();
  });
}

}  // namespace

ImportReport internal::import_and_report(const Checkpoint& source, const std::filesystem::path& directory,
                                         const ImportOptions& options) {
  std::vector<Contents*> sources{&Contents::of(source)};
  UsualLayout layout = usual_layout(*sources[0], options.step);
  for (const std::string& warning : layout.warnings)
    Log(options.log).warn("{}: {}", source.info().id, warning);
  Metadata& metadata = layout.metadata;
  metadata.at.step = options.step ? *options.step : step_to_import(source.info(), layout, Log(options.log));
  if (const auto& named = source.info().metadata) {
    if (!layout.known.contains("epoch")) metadata.at.epoch = named->at.epoch;
    metadata.metrics.insert(named->metrics.begin(), named->metrics.end());
  }
  metadata.kind = options.major || metadata.kind == Kind::major ? Kind::major : Kind::minor;
  metadata.reason = "imported from " + source.info().id;
  metadata.alarm = false;

  const auto device = std::make_shared<FileDevice>();
  Map state = device->views_of(layout.state, *sources[0]).as<Map>();
  for (const auto& [name, part] : options.parts) {
    if (state.find(name))
      fail(ErrorCode::invalid_argument,
           "the import has a part '{}' already, so {} can't be added under that name", name, part.info().id);
    Contents& contents = *sources.emplace_back(&Contents::of(part));
    state.set(name, device->views_of(part_in(contents, name), contents));
  }
  const Context context{directory_to_write(directory, Log(options.log)), Log(options.log)};

  std::uint64_t total = options.dry_run ? 0 : device->bytes();
  for (const Contents* contents : sources) total += contents->bytes_to_check();
  device->tick = ticks_toward(total, options.progress);
  for (Contents* contents : sources) with_context(contents->info.id, [&] { contents->check(device->tick); });
  if (options.dry_run) return preview_import(context, state, metadata, device->bytes());
  ImportReport report;
  const auto wrapper = [&](Publisher& publisher, const auto& save) {
    save_beside_fuller_checkpoint(context, publisher, state, save, report);
  };
  report.added = save_once(context, {.config = layout.config}, state, metadata, wrapper);
  return report;
}

CheckpointInfo import_checkpoint(const Checkpoint& source, const std::filesystem::path& directory,
                                 const ImportOptions& options) {
  return import_and_report(source, directory, options).added;
}

}  // namespace ckpt
