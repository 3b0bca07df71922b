#include "viewer.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>

#include "api/tree.hpp"
#include "tree.hpp"

namespace ckpt::python {
namespace {

nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

Shape shape_from(const nb::object& numbers) {
  Shape shape(nb::len(numbers));
  for (std::size_t dimension = 0; dimension < shape.size(); ++dimension)
    shape[dimension] = PyLong_AsLongLong(PyTuple_GetItem(numbers.ptr(), static_cast<Py_ssize_t>(dimension)));
  if (PyErr_Occurred()) throw nb::python_error();
  return shape;
}

// Makes views of PyTorch's plain tensors. Training waits while this runs for each tensor of a save, so it
// asks PyTorch as little as it can. Any tensor that it declines is left to _encoding/tensors.py, whose
// is_viewable() must hold for all that it accepts.
class Viewer {
 public:
  Viewer(nb::tuple types, nb::dict dtype_names, nb::object handle_of)
      : types_(std::move(types)), dtype_names_(std::move(dtype_names)), handle_of_(std::move(handle_of)) {
    for (const auto& [dtype, name] : dtype_names_) {
      if (const auto known = dtype_named(from_str(name))) dtypes_.emplace(dtype.ptr(), *known);
    }
  }

  std::optional<TensorView> view(nb::handle tensor) const {
    if (!tensor.type().is(types_[0]) && !tensor.type().is(types_[1])) return std::nullopt;
    try {
      return read(tensor);
    } catch (const nb::python_error& error) {
      // A sparse tensor has no address, and a nested one no shape.
      if (!error.matches(PyExc_RuntimeError)) throw;
      return std::nullopt;
    }
  }

  // Returns nullopt unless `container` is a list of such tensors, or a dict of them by strings.
  std::optional<Value> views(nb::handle container) const {
    const bool is_dict = PyDict_CheckExact(container.ptr());
    if (!is_dict && !PyList_CheckExact(container.ptr())) return std::nullopt;
    const nb::list owners;
    const ObjectRef owner = make_ref(owners);
    const auto owned_view = [&, owners = owners](nb::handle tensor) mutable {
      std::optional<TensorView> it = view(tensor);
      if (it) it->owner = owner;
      owners.append(tensor);
      return it;
    };
    return is_dict ? entries(nb::borrow<nb::dict>(container), owned_view) : items(container, owned_view);
  }

  // FSDP frees the memory of a gathered parameter, and keeps the tensor.
  bool has_memory(nb::handle tensor) const {
    return nb::cast<std::size_t>(tensor.attr(untyped_storage_)().attr(nbytes_)()) > 0;
  }

 private:
  template <typename View>
  static std::optional<Value> entries(const nb::dict& dict, View view_of) {
    Map map;
    for (const auto& [key, tensor] : dict) {
      std::optional<TensorView> it = PyUnicode_CheckExact(key.ptr()) ? view_of(tensor) : std::nullopt;
      if (!it) return std::nullopt;
      if (map.size() == 0) map.reserve(dict.size());
      map.set(from_str(key), std::move(*it));
    }
    return map;
  }

  template <typename View>
  static std::optional<Value> items(nb::handle tensors, View view_of) {
    List list;
    for (const nb::handle tensor : tensors) {
      std::optional<TensorView> it = view_of(tensor);
      if (!it) return std::nullopt;
      if (list.empty()) list.reserve(nb::len(tensors));
      list.emplace_back(std::move(*it));
    }
    return list;
  }

  std::optional<TensorView> read(nb::handle tensor) const {
    const auto is_true = [](const nb::object& answer) { return answer.ptr() == Py_True; };
    const bool is_on_cpu = is_true(tensor.attr(is_cpu_));
    const auto dtype = dtypes_.find(nb::object(tensor.attr(dtype_)).ptr());
    if (dtype == dtypes_.end() || !(is_on_cpu || is_true(tensor.attr(is_cuda_)))) return std::nullopt;
    // These flags say that the values are not those in memory.
    const bool is_complex = name_of(dtype->second).starts_with("complex");
    if (is_true(tensor.attr(is_neg_)()) || (is_complex && is_true(tensor.attr(is_conj_)())))
      return std::nullopt;

    TensorView view{to_pointer(nb::cast<std::uintptr_t>(tensor.attr(data_ptr_)())), dtype->second,
                    shape_from(tensor.attr(shape_))};
    if (!is_true(tensor.attr(is_contiguous_)())) view.strides = shape_from(tensor.attr(stride_)());
    if (!is_on_cpu)
      view.device = nb::cast<const DeviceHandle&>(handle_of_(tensor.attr(get_device_)())).device;
    return view;
  }

  nb::tuple types_;
  nb::dict dtype_names_;  // It keeps the keys of `dtypes_` alive.
  std::unordered_map<PyObject*, DType> dtypes_;
  nb::object handle_of_;
  nb::object is_cpu_ = interned("is_cpu"), is_cuda_ = interned("is_cuda"), dtype_ = interned("dtype"),
             is_neg_ = interned("is_neg"), is_conj_ = interned("is_conj"), data_ptr_ = interned("data_ptr"),
             shape_ = interned("shape"), is_contiguous_ = interned("is_contiguous"),
             stride_ = interned("stride"), get_device_ = interned("get_device"),
             untyped_storage_ = interned("untyped_storage"), nbytes_ = interned("nbytes");
};

// Returns a checksum of the shape and dtype, and one of about `count` evenly spaced elements. Returns nullopt
// unless the tensor is packed host memory.
std::optional<std::pair<std::uint64_t, std::uint64_t>> sample_of(const Viewer& viewer, nb::handle tensor,
                                                                 std::size_t count) {
  std::optional<TensorView> view = viewer.view(tensor);
  if (!view || view->device || !view->data || !view->strides.empty()) return std::nullopt;
  const std::size_t elements = internal::element_count(view->shape), size = size_of(view->dtype);
  if (elements == 0 || !viewer.has_memory(tensor)) return std::nullopt;
  const std::size_t step = elements / count | 1;
  Bytes sample((elements + step - 1) / step * size);
  internal::gather(
      {{static_cast<std::int64_t>(sample.size() / size)}, {static_cast<std::int64_t>(step)}, {1}}, size,
      static_cast<const std::byte*>(view->data), sample.data());
  view->shape.push_back(static_cast<std::int64_t>(view->dtype));
  return std::pair(internal::checksum_of(std::as_bytes(std::span(view->shape))),
                   internal::checksum_of(sample));
}

void set_per_rank(OwnedViews& views) { internal::mark_per_rank(views.tree.value()); }

}  // namespace

void bind_viewer(nb::module_& module) {
  nb::class_<OwnedViews>(module, "TensorViews").def("set_per_rank", set_per_rank);

  nb::class_<Viewer>(module, "Viewer")
      .def(nb::init<nb::tuple, nb::dict, nb::object>())
      .def("view",
           [](const Viewer& self, nb::handle tensor) -> std::optional<OwnedView> {
             std::optional<TensorView> view = self.view(tensor);
             if (!view) return std::nullopt;
             return OwnedView{std::move(*view), nb::borrow(tensor)};
           })
      .def("sample", sample_of)
      .def("views", [](const Viewer& self, nb::handle container) -> std::optional<OwnedViews> {
        std::optional<Value> tree = self.views(container);
        if (!tree) return std::nullopt;
        return OwnedViews{std::move(tree)};
      });
}

}  // namespace ckpt::python
