#include "api/saves.hpp"
#include "tree.hpp"

namespace ckpt::python {
namespace {

Metadata manual_save(const Counts& at, bool major, const Measures& measures) {
  return {.at = to_progress(at),
          .loss = measures.first,
          .metrics = measures.second,
          .kind = major ? Kind::major : Kind::minor,
          .reason = "manual"};
}

nb::object save_once(const nb::bytes& directory, nb::handle state, const Counts& at, bool major,
                     const Measures& measures, const nb::dict& settings) {
  Mailbox mailbox;
  const Options options = to_options(settings, mailbox);
  const Value tree = to_value(state);
  return to_python(mailbox.call([&, path = to_path(directory)] {
    return internal::save_once(internal::context_for(path, options.log), options, tree.as<Map>(),
                               manual_save(at, major, measures));
  }));
}

class OpenSave {
 public:
  OpenSave(const nb::bytes& directory, const Counts& at, bool major, const Measures& measures,
           const nb::dict& settings) {
    const Options options = to_options(settings, mailbox_);
    save_ = mailbox_.call([&, path = to_path(directory)] {
      return std::make_unique<internal::PlannedSave>(internal::context_for(path, options.log), options,
                                                     manual_save(at, major, measures));
    });
    folder = from_path(save_->folder());
  }

  nb::object commit(nb::handle outline, const std::vector<nb::bytes>& shares) {
    if (!save_) throw Error(ErrorCode::invalid_state, "this save is over");
    const Value tree = to_value(outline);
    std::vector<std::string> messages;
    messages.reserve(shares.size());
    for (const nb::bytes& share : shares) messages.emplace_back(share.c_str(), share.size());
    return to_python(
        mailbox_.call([&] { return std::exchange(save_, nullptr)->commit(tree.as<Map>(), messages); }));
  }

  void give_up() { save_.reset(); }

  nb::object folder;

 private:
  Mailbox mailbox_;
  std::unique_ptr<internal::PlannedSave> save_;
};

nb::bytes write_share(const nb::bytes& folder, int rank, nb::handle boxes, nb::handle values) {
  const Value box_list = to_value(boxes);
  const Value value_map = to_value(values);
  const std::string share = Mailbox().call([&, path = to_path(folder)] {
    return internal::PlannedSave::write_rank(internal::context_for(path), rank, box_list.as<List>(),
                                             value_map.as<Map>());
  });
  return nb::bytes(share.data(), share.size());
}

}  // namespace

void bind_single_saves(nb::module_& module) {
  module.def("save_once", &save_once);
  module.def("write_share", &write_share);
  nb::class_<OpenSave>(module, "OpenSave")
      .def(nb::init<const nb::bytes&, const Counts&, bool, const Measures&, const nb::dict&>())
      .def_ro("folder", &OpenSave::folder)
      .def("commit", &OpenSave::commit)
      .def("give_up", &OpenSave::give_up);
}

}  // namespace ckpt::python
