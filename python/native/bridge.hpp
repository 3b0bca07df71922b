#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <mutex>
#include <vector>

#include "ckpt/ckpt.hpp"

// The core runs without the GIL. Only the calling thread takes it back, but for calls to the ranks' store.
namespace ckpt::python {

namespace nb = nanobind;

// A Python object that C++ may copy and drop without the GIL.
using ObjectRef = std::shared_ptr<nb::object>;
ObjectRef make_ref(nb::object object);

// Any bytes survive the way to str and back.
nb::str to_str(std::string_view text);
std::string from_str(nb::handle text);
std::filesystem::path to_path(const nb::bytes& path);
nb::object from_path(const std::filesystem::path& path);

// A class of ckpt._types.
nb::object python_type(const char* name);

void translate_errors();

// Throws a ckpt.Error as the core's own, which it acts on, and anything else as it is.
[[noreturn]] void rethrow_for_core(nb::python_error& error);

template <typename Action>
auto call_python(Action action) {
  const nb::gil_scoped_acquire gil;
  try {
    return action();
  } catch (nb::python_error& error) {
    rethrow_for_core(error);
  }
}

// Keeps the core's messages until a call returns, so that no thread of ours needs the interpreter.
class LogBuffer {
 public:
  Logger logger();
  void flush();

  // Runs `action` without the GIL.
  template <typename Action>
  auto call(const Action& action) {
    if constexpr (std::is_void_v<decltype(action())>) {
      run_and_flush(action);
    } else {
      std::optional<decltype(action())> result;
      run_and_flush([&] { result.emplace(action()); });
      return std::move(*result);
    }
  }

 private:
  template <typename Action>
  void run_and_flush(const Action& action) {
    try {
      const nb::gil_scoped_release no_gil;
      action();
    } catch (...) {
      flush();
      throw;
    }
    flush();
  }

  struct Messages {
    std::mutex mutex;
    std::vector<std::pair<LogLevel, std::string>> waiting;
  };
  std::shared_ptr<Messages> messages_ = std::make_shared<Messages>();
};

}  // namespace ckpt::python
