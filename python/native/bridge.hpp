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

#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "ckpt/ckpt.hpp"

// What every binding needs: strings, paths, errors, log messages and the GIL.
//
// The core runs without the GIL, and takes it back only to call a Python object or to drop one. Most calls
// come from the calling thread. A background save also makes some, to reach the ranks' store and, with
// `overlap`, to copy from a device.
namespace ckpt::python {

namespace nb = nanobind;

// A reference to a Python object that C++ may copy and drop without holding the GIL.
using ObjectRef = std::shared_ptr<nb::object>;
ObjectRef make_ref(nb::object object);

// Any str survives the way to C++ and back, even one with lone surrogates. to_str() also accepts bytes that
// are not UTF-8.
nb::str to_str(std::string_view text);
std::string from_str(nb::handle text);
std::filesystem::path to_path(const nb::bytes& path);
nb::object from_path(const std::filesystem::path& path);

// Returns an attribute of ckpt._types, which is usually a class.
nb::object python_type(const char* name);

void translate_errors();

// Rethrows a ckpt.Error as the core's Error, so that the core can act on its code. Any other exception is
// rethrown unchanged.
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

// Buffers the core's log messages until a call returns, so that no background thread needs the interpreter to
// log.
class LogBuffer {
 public:
  Logger logger();
  void flush();

  // Runs `action` without the GIL, and then passes the buffered messages to Python's logger, even if it
  // throws.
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
