#include "tree.hpp"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "api/text.hpp"
#include "api/tree.hpp"

namespace ckpt::python {
namespace {

class ToValue {
 public:
  explicit ToValue(nb::handle root) : root_(make_ref(nb::borrow(root))) {}

  Value operator()(nb::handle node) const {
    if (nb::isinstance<OwnedView>(node)) {
      TensorView view = nb::inst_ptr<OwnedView>(node)->view;
      // All views have the same owner, so that releasing them takes the GIL only once.
      view.owner = root_;
      return view;
    }
    if (nb::isinstance<OwnedViews>(node))
      return std::exchange(nb::inst_ptr<OwnedViews>(node)->tree, {}).value();
    if (node.is_none()) return {};
    if (nb::isinstance<nb::bool_>(node)) return nb::cast<bool>(node);
    if (nb::isinstance<nb::int_>(node)) return nb::cast<std::int64_t>(node);
    if (nb::isinstance<nb::float_>(node)) return nb::cast<double>(node);
    if (nb::isinstance<nb::str>(node)) return from_str(node);
    if (nb::isinstance<nb::list>(node)) return items(node);
    if (nb::isinstance<nb::tuple>(node)) return Tuple{items(node)};
    if (nb::isinstance<nb::dict>(node)) return entries(nb::borrow<nb::dict>(node));
    if (nb::isinstance<SavedTensor>(node)) return nb::cast<SavedTensor>(node);
    if (nb::isinstance<nb::bytes>(node)) {
      const auto bytes = nb::borrow<nb::bytes>(node);
      const auto* first = static_cast<const std::byte*>(bytes.data());
      return Bytes(first, first + bytes.size());
    }
    return Tagged(from_str(node.attr("tag")), (*this)(node.attr("value")));
  }

 private:
  List items(nb::handle sequence) const {
    List list;
    for (const nb::handle item : sequence) list.push_back((*this)(item));
    return list;
  }

  Map entries(const nb::dict& dict) const {
    Map map;
    map.reserve(dict.size());
    for (const auto& [key, item] : dict)
      map.set(nb::isinstance<nb::str>(key) ? Key(from_str(key)) : Key(nb::cast<std::int64_t>(key)),
              (*this)(item));
    return map;
  }

  ObjectRef root_;
};

nb::object list_of(const List& items) {
  nb::list list;
  for (const Value& item : items) list.append(to_python(item));
  return list;
}

nb::object dict_of(const Map& map) {
  nb::dict dict;
  for (const auto& [key, item] : map)
    dict[std::visit([](const auto& it) { return to_python(Value(it)); }, key)] = to_python(item);
  return dict;
}

using internal::ContainerHead;

// Writes Python's plain values straight to the bytes of a packed node. Types must match exactly, because an
// instance of a subclass would be restored as its base class.
class Packer {
 public:
  explicit Packer(std::size_t max_bytes) : max_bytes_(max_bytes) {}

  // Returns false if the node holds a value that is not plain, or passes a limit.
  bool write(nb::handle node, int depth_left) {
    if (depth_left < 0 || wire_.bytes.size() > max_bytes_) return false;
    if (PyList_CheckExact(node.ptr())) return write_items(ContainerHead::Kind::list, node, depth_left);
    if (PyTuple_CheckExact(node.ptr())) return write_items(ContainerHead::Kind::tuple, node, depth_left);
    if (PyDict_CheckExact(node.ptr())) return write_entries(nb::borrow<nb::dict>(node), depth_left);
    const std::optional<Value> scalar = scalar_of(node);
    if (scalar) internal::write_tree(wire_, *scalar);
    return scalar.has_value();
  }

  nb::bytes bytes() const { return nb::bytes(wire_.bytes.data(), wire_.bytes.size()); }

 private:
  static std::optional<Value> scalar_of(nb::handle node) {
    if (PyLong_CheckExact(node.ptr())) {
      std::int64_t number = 0;
      return nb::try_cast(node, number) ? std::optional<Value>(number) : std::nullopt;
    }
    if (PyFloat_CheckExact(node.ptr())) return nb::cast<double>(node);
    if (PyUnicode_CheckExact(node.ptr())) return from_str(node);
    const bool is_plain = node.is_none() || PyBool_Check(node.ptr()) || PyBytes_CheckExact(node.ptr());
    return is_plain ? std::optional(to_value(node)) : std::nullopt;
  }

  bool write_items(ContainerHead::Kind kind, nb::handle items, int depth_left) {
    internal::write_head(wire_, {kind, nb::len(items)});
    bool is_plain = true;
    for (auto item = items.begin(); is_plain && item != items.end(); ++item)
      is_plain = write(*item, depth_left - 1);
    return is_plain;
  }

  bool write_entries(const nb::dict& dict, int depth_left) {
    internal::write_head(wire_, {ContainerHead::Kind::map, dict.size()});
    bool is_plain = true;
    for (auto entry = dict.begin(); is_plain && entry != dict.end(); ++entry) {
      const auto [key, item] = *entry;
      is_plain = (PyLong_CheckExact(key.ptr()) || PyUnicode_CheckExact(key.ptr())) &&
                 write(key, depth_left - 1) && write(item, depth_left - 1);
    }
    return is_plain;
  }

  internal::WireWriter wire_;
  std::size_t max_bytes_;
};

nb::object unpack(internal::WireReader& wire, int depth) {
  if (depth > internal::limits::tree_depth)
    throw Error(ErrorCode::damaged, "a packed node is nested too deep");
  const auto head = internal::read_head(wire);
  if (!head) return to_python(internal::read_plain(wire));
  if (head->kind == ContainerHead::Kind::map) {
    nb::dict dict;
    for (std::size_t left = head->size; left > 0; --left) {
      const nb::object key = unpack(wire, depth + 1);
      dict[key] = unpack(wire, depth + 1);
    }
    return dict;
  }
  nb::list items;
  for (std::size_t left = head->size; left > 0; --left) items.append(unpack(wire, depth + 1));
  if (head->kind == ContainerHead::Kind::tuple) return nb::tuple(items);
  return items;
}

}  // namespace

Value to_value(nb::handle tree) { return ToValue(tree)(tree); }

nb::object to_python(const Value& value) {
  return std::visit(
      internal::Overloaded{
          [](std::monostate) -> nb::object { return nb::none(); },
          [](const std::string& text) -> nb::object { return to_str(text); },
          [](const Bytes& bytes) -> nb::object { return nb::bytes(bytes.data(), bytes.size()); },
          [](const List& list) { return list_of(list); },
          [](const Tuple& tuple) -> nb::object { return nb::tuple(list_of(tuple.items)); },
          [](const Map& map) { return dict_of(map); },
          [](const Tagged& it) { return python_type("Tagged")(to_str(it.tag()), to_python(it.value())); },
          [](const TensorView& view) { return nb::cast(OwnedView{view, nb::none()}); },
          [](const auto& plain) { return nb::cast(plain, nb::rv_policy::copy); }},
      value.node());
}

void bind_tree(nb::module_& module) {
  nb::class_<OwnedView>(module, "TensorView")
      .def(
          "__init__",
          [](OwnedView* self, nb::object owner, std::uintptr_t address, std::string_view dtype_name,
             Shape shape, Shape strides, const DeviceHandle* device) {
            const auto dtype = dtype_named(dtype_name);
            if (!dtype) internal::fail(ErrorCode::unsupported, "the dtype {} can't be stored", dtype_name);
            new (self) OwnedView{{to_pointer(address), *dtype, std::move(shape), std::move(strides),
                                  device ? device->device : nullptr},
                                 std::move(owner)};
          },
          nb::arg("owner"), nb::arg("address"), nb::arg("dtype"), nb::arg("shape"), nb::arg("strides"),
          nb::arg("device").none())
      .def("set_shard", [](OwnedView& it, Shape whole, Shape offset, int copies,
                           int copy) { it.view.shard = {std::move(whole), std::move(offset), copies, copy}; })
      .def("set_per_rank", [](OwnedView& it) { it.view.per_rank = true; })
      .def("set_steady", [](OwnedView& it) { it.view.steady = true; });

  nb::class_<SavedTensor>(module, "SavedTensor")
      .def_ro("id", &SavedTensor::id)
      .def_prop_ro("dtype", [](const SavedTensor& it) { return name_of(it.dtype); })
      .def_prop_ro("shape", [](const SavedTensor& it) { return nb::tuple(nb::cast(it.shape)); });

  module.attr("MAX_TREE_DEPTH") = internal::limits::tree_depth;
  module.attr("MAX_TREE_NODES") = internal::limits::tree_nodes;
  module.attr("MAX_INDEX_BYTES") = internal::limits::index_bytes;
  module.def("pack", [](nb::handle container, int max_depth, std::size_t max_bytes) -> nb::object {
    Packer packer(max_bytes);
    if (!packer.write(container, max_depth)) return nb::none();
    return packer.bytes();
  });
  module.def("unpack", [](const nb::bytes& packed) {
    internal::WireReader wire({packed.c_str(), packed.size()});
    return unpack(wire, 0);
  });

  module.def(
      "describe", [](nb::handle tree) { return to_str(describe(to_value(tree))); }, nb::arg("tree").none());
}

}  // namespace ckpt::python
