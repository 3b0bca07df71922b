#include "bridge.hpp"

#include <array>
#include <exception>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "api/text.hpp"

namespace ckpt::python {
namespace {

// The names are in the order of ErrorCode.
constexpr std::array<std::string_view, 11> code_names{
    "invalid_argument", "invalid_state", "not_found",     "io",       "no_space", "damaged", "unsupported",
    "mismatch",         "busy",          "out_of_memory", "rank_lost"};

}  // namespace

ObjectRef make_ref(nb::object object) {
  return {new nb::object(std::move(object)), [](nb::object* owned) {
            if (!nb::is_alive()) return;
            const nb::gil_scoped_acquire gil;
            delete owned;
          }};
}

nb::str to_str(std::string_view text) {
  const auto decode = [&](const char* errors) {
    return PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), errors);
  };
  PyObject* decoded = decode("surrogatepass");
  if (!decoded) {  // The text came from C++, and is not UTF-8.
    PyErr_Clear();
    decoded = decode("surrogateescape");
  }
  if (!decoded) nb::raise_python_error();
  return nb::steal<nb::str>(decoded);
}

std::string from_str(nb::handle text) {
  const auto bytes = nb::steal<nb::bytes>(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogatepass"));
  if (!bytes.is_valid()) nb::raise_python_error();
  return {bytes.c_str(), bytes.size()};
}

std::filesystem::path to_path(const nb::bytes& path) {
  std::string text(path.c_str(), path.size());
  if (text.find('\0') != std::string::npos)
    throw Error(ErrorCode::invalid_argument, "a path holds a null byte");
  return text;
}

nb::object from_path(const std::filesystem::path& path) {
  return python_type("Path")(nb::steal(PyUnicode_DecodeFSDefault(path.c_str())));
}

nb::object python_type(const char* name) { return nb::module_::import_("ckpt._types").attr(name); }

void translate_errors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      const nb::object type = python_type("Error");
      const nb::object raised =
          type(code_names.at(static_cast<std::size_t>(error.code())), to_str(error.what()));
      PyErr_SetObject(type.ptr(), raised.ptr());
    }
  });
}

void rethrow_for_core(nb::python_error& error) {
  if (error.matches(python_type("Error"))) {
    const std::string code = from_str(error.value().attr("code"));
    for (std::size_t number = 0; number < code_names.size(); ++number) {
      if (code_names[number] == code)
        throw Error(static_cast<ErrorCode>(number), from_str(nb::str(error.value())));
    }
  }
  throw std::move(error);
}

Logger LogBuffer::logger() {
  return [messages = messages_](LogLevel level, std::string_view message) {
    const std::scoped_lock guard(messages->mutex);
    messages->waiting.emplace_back(level, internal::escape_for_terminal(message));
  };
}

void LogBuffer::flush() {
  std::unique_lock guard(messages_->mutex);
  const auto waiting = std::exchange(messages_->waiting, {});
  guard.unlock();
  for (const auto& [level, message] : waiting) {
    const char* method = level == LogLevel::info ? "info" : level == LogLevel::warning ? "warning" : "error";
    python_type("logger").attr(method)(to_str(message));
  }
}

}  // namespace ckpt::python
