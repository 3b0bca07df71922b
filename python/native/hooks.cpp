#include "hooks.hpp"

#include <nanobind/ndarray.h>

#include <array>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "api/health.hpp"
#include "tree.hpp"

namespace ckpt::python {
namespace {

// Calls the methods of a Python object from C++, and takes the GIL for each call.
class Hooks {
 public:
  explicit Hooks(nb::object object) : object_(make_ref(std::move(object))) {}

  const nb::object& object() const { return *object_; }

  template <typename Result, typename... Args>
  Result call(const char* method, Args... args) const {
    return call_python([&] { return nb::cast<Result>(object_->attr(method)(args...)); });
  }

  template <typename... Args>
  void run(const char* method, Args... args) const {
    call_python([&] { object_->attr(method)(args...); });
  }

 private:
  ObjectRef object_;
};

std::uintptr_t address_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

class PythonDevice final : public Device, public Hooks {
 public:
  using Hooks::Hooks;

  std::string name() const override { return call<std::string>("name"); }
  std::optional<int> cuda_index() const override { return call<std::optional<int>>("cuda_index"); }
  void synchronize() override { run("synchronize"); }
  void reset_peak() override { run("reset_peak"); }
  void empty_cache() override { run("empty_cache"); }

  void copy_to_host(void* host, const void* device, std::size_t bytes) override {
    run("copy_to_host", address_of(host), address_of(device), bytes);
  }

  void copy_to_host_aside(void* host, const void* device, std::size_t bytes) override {
    run("copy_to_host_aside", address_of(host), address_of(device), bytes);
  }

  void copy_to_device(void* device, const void* host, std::size_t bytes) override {
    run("copy_to_device", address_of(device), address_of(host), bytes);
  }

  std::function<void()> mark_copies() override {
    return call_python([&]() -> std::function<void()> {
      return [hooks = Hooks(object().attr("mark_copies")())] { hooks.run("__call__"); };
    });
  }

  std::shared_ptr<void> allocate_pinned(std::size_t bytes) override {
    return call_python([&]() -> std::shared_ptr<void> {
      const nb::object buffer = object().attr("allocate_pinned")(bytes);
      if (buffer.is_none()) return nullptr;
      return {make_ref(buffer), to_pointer(nb::cast<std::uintptr_t>(buffer.attr("address")))};
    });
  }

  std::optional<DeviceMemory> memory() override {
    const auto numbers = call<std::optional<std::array<std::uint64_t, 6>>>("memory");
    if (!numbers) return std::nullopt;
    const auto [allocated, reserved, peak, free, retries, fragments] = *numbers;
    const auto [limit, is_integrated] = call<std::pair<std::optional<std::uint64_t>, bool>>("memory_limits");
    return DeviceMemory{allocated, reserved, peak, free, retries, fragments, limit, is_integrated};
  }
};

class PythonStateful final : public Stateful,
                             public internal::ThreadSafeWatch,
                             public internal::ReportsSize,
                             Hooks {
 public:
  using Hooks::Hooks;

  bool holds_weights() const override { return call<bool>("holds_weights"); }

  Value capture() override {
    return call_python([&] { return to_value(object().attr("capture")()); });
  }

  internal::TensorBytes tensor_bytes() override {
    const auto [replicated, own] = call<std::pair<std::uint64_t, std::uint64_t>>("tensor_bytes");
    return {replicated, own};
  }

  Devices devices() override {
    Devices found;
    for (const DeviceHandle& handle : call<std::vector<DeviceHandle>>("devices"))
      found.push_back(handle.device);
    return found;
  }

  void check(const Value& saved, Check& check) override {
    call_python([&] { object().attr("check")(to_python(saved), nb::cast(check, nb::rv_policy::reference)); });
  }

  void restore(const Value& saved, Loader& loader) override {
    call_python(
        [&] { object().attr("restore")(to_python(saved), nb::cast(loader, nb::rv_policy::reference)); });
  }

  std::function<std::optional<std::string>()> watch() override {
    return call_python([&]() -> std::function<std::optional<std::string>()> {
      const nb::object changed = object().attr("watch")();
      if (changed.is_none()) return {};
      return [hooks = Hooks(changed)] { return hooks.call<std::optional<std::string>>("__call__"); };
    });
  }

  std::function<void()> mark() override {
    return call_python([&]() -> std::function<void()> {
      const nb::object undo = object().attr("mark")();
      if (undo.is_none()) return {};
      return [hooks = Hooks(undo)] { hooks.run("__call__"); };
    });
  }
};

class PythonRuntime final : public Runtime, public internal::TranslatesOutOfMemory, Hooks {
 public:
  using Hooks::Hooks;

  Value capture_rng(const Devices& devices) override {
    return call_python([&] { return to_value(object().attr("capture_rng")(objects_of(devices))); });
  }

  std::string restore_rng(const Value& saved, const Devices& devices) override {
    return call_python(
        [&] { return from_str(object().attr("restore_rng")(to_python(saved), objects_of(devices))); });
  }

  void adopt_data_order(const Value& saved) override {
    call_python([&] { object().attr("adopt_data_order")(to_python(saved)); });
  }

  void reseed(std::uint64_t salt, const Devices& devices) override {
    call_python([&] { object().attr("reseed")(salt, objects_of(devices)); });
  }

  // This is always false, because the Python package turns PyTorch's errors into ours itself, after it has
  // released the failed pass's frames.
  bool is_out_of_memory(const std::exception& /*error*/) const override { return false; }

 private:
  static nb::list objects_of(const Devices& devices) {
    nb::list objects;
    for (const auto& device : devices) objects.append(dynamic_cast<const PythonDevice&>(*device).object());
    return objects;
  }
};

class PythonRanks final : public Ranks, Hooks {
 public:
  using Hooks::Hooks;

  int rank() const override { return call<int>("rank"); }
  int world_size() const override { return call<int>("world_size"); }
  std::int64_t collectives() override { return call<std::int64_t>("collectives"); }
  void erase(const std::string& key) override { run("erase", key); }

  void set(const std::string& key, const std::string& value) override {
    call_python([&] { object().attr("set")(key, nb::bytes(value.data(), value.size())); });
  }

  std::optional<std::string> get(const std::string& key) override {
    return call_python([&]() -> std::optional<std::string> {
      const nb::object value = object().attr("get")(key);
      if (value.is_none()) return std::nullopt;
      const auto bytes = nb::cast<nb::bytes>(value);
      return std::string(bytes.c_str(), bytes.size());
    });
  }
};

}  // namespace

std::shared_ptr<Ranks> ranks_of(nb::object hooks) { return std::make_shared<PythonRanks>(std::move(hooks)); }
std::shared_ptr<Stateful> stateful_of(nb::object hooks) {
  return std::make_shared<PythonStateful>(std::move(hooks));
}
std::shared_ptr<Runtime> runtime_of(nb::object hooks) {
  return std::make_shared<PythonRuntime>(std::move(hooks));
}

void bind_hooks(nb::module_& module) {
  nb::class_<DeviceHandle>(module, "Device").def("__init__", [](DeviceHandle* self, nb::object hooks) {
    new (self) DeviceHandle{std::make_shared<PythonDevice>(std::move(hooks))};
  });

  nb::class_<Check>(module, "Check")
      .def("wanted", [](Check& it, const nb::str& key) { return it.wanted(from_str(key)); })
      .def("mismatch", [](Check& it, const nb::str& key,
                          const nb::str& what) { it.mismatch(from_str(key), from_str(what)); })
      .def(
          "tensor",
          [](Check& it, const nb::str& key, nb::handle saved, nb::handle live) {
            it.tensor(from_str(key), to_value(saved), to_view(live));
          },
          nb::arg("key"), nb::arg("saved").none(), nb::arg("live"));

  nb::class_<Loader>(module, "Loader")
      .def("wanted", [](Loader& it, const nb::str& key) { return it.wanted(from_str(key)); })
      .def("warn", [](Loader& it, const nb::str& message) { it.warn(from_str(message)); })
      .def("read_into", [](Loader& it, const SavedTensor& saved,
                           nb::handle target) { it.read_into(saved, to_view(target)); })
      .def("wait", &Loader::wait, nb::call_guard<nb::gil_scoped_release>());

  module.def(
      "dlpack_bytes",
      [](std::uintptr_t address, std::size_t size, int device_type, int device_id) {
        return nb::ndarray<std::uint8_t>(to_pointer(address), {size}, {}, {}, nb::dtype<std::uint8_t>(),
                                         device_type, device_id);
      },
      nb::rv_policy::reference);
}

}  // namespace ckpt::python
