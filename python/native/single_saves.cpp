#include "single_saves.hpp"

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "api/saves.hpp"
#include "options.hpp"
#include "store.hpp"
#include "tree.hpp"

namespace ckpt::python {
namespace {

Metadata manual_save(const Counts& at, bool major, const LossAndMetrics& loss_and_metrics) {
  return {.at = to_progress(at),
          .loss = loss_and_metrics.first,
          .metrics = loss_and_metrics.second,
          .kind = major ? Kind::major : Kind::minor,
          .reason = "manual"};
}

nb::object save_once(const nb::bytes& directory, nb::handle state, const Counts& at, bool major,
                     const LossAndMetrics& loss_and_metrics, const nb::dict& settings) {
  LogBuffer log_buffer;
  const Options options = to_options(settings, log_buffer);
  const Value tree = to_value(state);
  return to_python(log_buffer.call([&, path = to_path(directory)] {
    return internal::save_once(internal::context_for(path, options.log), options, tree.as<Map>(),
                               manual_save(at, major, loss_and_metrics));
  }));
}

// Owns a PlannedSave for the Distributed Checkpoint writer, until commit() or give_up().
class OpenSave {
 public:
  OpenSave(const nb::bytes& directory, const Counts& at, bool major, const LossAndMetrics& loss_and_metrics,
           const nb::dict& settings) {
    const Options options = to_options(settings, log_buffer_);
    save_ = log_buffer_.call([&, path = to_path(directory)] {
      return std::make_unique<internal::PlannedSave>(internal::context_for(path, options.log), options,
                                                     manual_save(at, major, loss_and_metrics));
    });
    folder = from_path(save_->folder());
  }

  nb::object commit(nb::handle outline, const std::vector<nb::bytes>& rank_messages) {
    if (!save_) throw Error(ErrorCode::invalid_state, "this save has already been committed, or has failed");
    const Value tree = to_value(outline);
    std::vector<std::string> messages;
    messages.reserve(rank_messages.size());
    for (const nb::bytes& message : rank_messages) messages.emplace_back(message.c_str(), message.size());
    return to_python(
        log_buffer_.call([&] { return std::exchange(save_, nullptr)->commit(tree.as<Map>(), messages); }));
  }

  void give_up() { save_.reset(); }

  nb::object folder;

 private:
  LogBuffer log_buffer_;
  std::unique_ptr<internal::PlannedSave> save_;
};

nb::bytes write_rank(const nb::bytes& folder, int rank, nb::handle shards, nb::handle values) {
  const Value shard_list = to_value(shards);
  const Value value_map = to_value(values);
  const std::string message = LogBuffer().call([&, path = to_path(folder)] {
    return internal::PlannedSave::write_rank(internal::context_for(path), rank, shard_list.as<List>(),
                                             value_map.as<Map>());
  });
  return nb::bytes(message.data(), message.size());
}

nb::object directory_to_write(const nb::bytes& directory) {
  LogBuffer log_buffer;
  const Logger log = log_buffer.logger();
  return from_path(
      log_buffer.call([&, path = to_path(directory)] { return internal::context_for(path, log).directory; }));
}

}  // namespace

void bind_single_saves(nb::module_& module) {
  module.def("directory_to_write", &directory_to_write);
  module.def("save_once", &save_once);
  module.def("write_rank", &write_rank);
  nb::class_<OpenSave>(module, "OpenSave")
      .def(nb::init<const nb::bytes&, const Counts&, bool, const LossAndMetrics&, const nb::dict&>())
      .def_ro("folder", &OpenSave::folder)
      .def("commit", &OpenSave::commit)
      .def("give_up", &OpenSave::give_up);
}

}  // namespace ckpt::python
