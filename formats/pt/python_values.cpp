#include <filesystem>

#include "formats/fail.hpp"
#include "formats/pt/unpickle.hpp"
#include "formats/tree/layout.hpp"

namespace ckpt::internal {
namespace {

// Before protocol 3, a pickle holds bytes as text, with one Latin-1 character for each byte.
Bytes latin1_of(const std::string& text) {
  Bytes bytes;
  for (std::size_t next = 0; next < text.size(); ++next) {
    auto byte = static_cast<std::uint8_t>(text[next]);
    if (byte >= 0x80) {
      if ((byte & 0xfe) != 0xc2 || ++next == text.size())
        fail(ErrorCode::mismatch, "the text is not Latin-1");
      byte = static_cast<std::uint8_t>(byte << 6 | (text[next] & 0x3f));
    }
    bytes.push_back(std::byte{byte});
  }
  return bytes;
}

// Returns the content of bytes or a bytearray. It also accepts text, which is how Python 2 pickles bytes.
std::string raw_bytes_of(const Value& value) {
  if (const auto* text = value.get_if<std::string>()) return *text;
  const Bytes& bytes = (value.get_if<Tagged>() ? untagged(value, "python.bytearray") : value).as<Bytes>();
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

Value entries_of(const PickledCall& call) {
  if (call.entries || call.arguments.empty()) return call.entries.value_or(Map{});
  const Value& given = call.arguments[0];
  return given.get_if<Map>()
             ? given
             : dict_of(sequence_of(given.get_if<Tagged>() ? untagged(given, "python.dict") : given));
}

std::optional<Value> collection_of(const PickledCall& call) {
  const List& arguments = call.arguments;
  if (call.name == "collections.OrderedDict") {
    // An OrderedDict with attributes is a module's state dict. It becomes a plain map without them, because
    // they hold only version numbers, which the module that loads it knows.
    return call.state && !call.state->is_none() ? entries_of(call)
                                                : Tagged("python.OrderedDict", entries_of(call));
  }
  if (call.name == "collections.Counter") return Tagged("python.Counter", entries_of(call));
  if (call.name == "collections.deque") {
    const List& items = arguments.empty() || !call.items.empty() ? call.items : sequence_of(arguments[0]);
    return Tagged("python.deque", Tuple{{items, arguments.size() > 1 ? arguments[1] : Value()}});
  }
  if (call.name != "collections.defaultdict") return std::nullopt;
  Value factory;  // stays none unless the factory is one of the built-in types below
  const std::string given = arguments.empty() ? "" : untagged(arguments[0], global_tag).as<std::string>();
  for (const char* name : {"int", "float", "list", "dict", "set"}) {
    if (given == fmt::format("builtins.{}", name)) factory = name;
  }
  if (given == "builtins.long") factory = "int";
  return Tagged("python.defaultdict", Tuple{{factory, call.entries.value_or(Map{})}});
}

std::optional<Value> path_of(const PickledCall& call) {
  const std::string type = call.name.substr(call.name.rfind('.') + 1);
  const bool is_windows = type == "WindowsPath" || type == "PureWindowsPath";
  if (!call.name.starts_with("pathlib.") || (!is_windows && type != "PosixPath" && type != "PurePosixPath"))
    return std::nullopt;
  std::filesystem::path path;
  for (const Value& part : call.arguments) path /= part.as<std::string>();
  return Tagged(is_windows            ? "python.PureWindowsPath"
                : type == "PosixPath" ? "python.Path"
                                      : "python.PurePosixPath",
                path.native());
}

// Converts a pickled NumPy dtype to the descriptor that .npy files use, such as "<f4".
Value descriptor_of(const PickledCall& call) {
  const auto& code = argument_of(call.arguments, 0).as<std::string>();
  const Value state = call.state.value_or(Value());
  const List& fields = sequence_of(state);
  if (code.size() < 2 || std::string_view("biufcUS").find(code[0]) == std::string_view::npos ||
      code.find_first_not_of("0123456789", 1) != std::string::npos)
    fail(ErrorCode::mismatch, "the dtype is not a plain one");
  return Tagged("numpy.dtype", argument_of(fields, 1).as<std::string>() + code);
}

Value array_of(const Value& dtype, const Value& shape, bool is_column_major, const Value& data,
               ForeignFile& file) {
  const auto& descriptor = untagged(dtype, "numpy.dtype").as<std::string>();
  const std::string bytes = raw_bytes_of(data);
  const Shape lengths = shape_of(shape);
  const auto ours = dtype_of_descriptor(descriptor);
  if (!ours && !is_column_major) return Tagged("numpy.ndarray", Tuple{{descriptor, shape, to_bytes(bytes)}});
  if (!ours || checked_byte_size(*ours, lengths) != bytes.size())
    fail(ErrorCode::mismatch, "the array is not a plain one");
  Shape strides;
  for (std::int64_t stride = 1; is_column_major && strides.size() < lengths.size();
       stride *= lengths[strides.size() - 1])
    strides.push_back(stride);
  return Tagged("numpy.ndarray", file.add({source_of(bytes), *ours, lengths, strides}));
}

}  // namespace

std::optional<DType> dtype_of_descriptor(std::string_view descriptor) {
  if (descriptor == "|b1") return DType::boolean;
  if (descriptor.size() < 3 || descriptor[0] == '>') return std::nullopt;
  for (const auto& [code, family] :
       {std::pair{'i', "int"}, {'u', "uint"}, {'f', "float"}, {'c', "complex"}}) {
    for (const int bytes : {1, 2, 4, 8, 16}) {
      if (descriptor.substr(1) == fmt::format("{}{}", code, bytes))
        return dtype_named(fmt::format("{}{}", family, 8 * bytes));
    }
  }
  return std::nullopt;
}

std::optional<Value> python_value_of(const PickledCall& call) {
  const auto argument = [&](std::size_t position) -> const Value& {
    return argument_of(call.arguments, position);
  };
  const std::string& name = call.name;
  if (name == "_codecs.encode" && argument(1) == Value("latin1"))
    return latin1_of(argument(0).as<std::string>());
  if (name == "builtins.bytes" && call.arguments.empty()) return Bytes();
  if (name == "builtins.bytearray")
    return Tagged("python.bytearray", call.arguments.empty() ? Bytes() : argument(0).as<Bytes>());
  if (name == "builtins.complex")
    return Tagged("python.complex", Tuple{{argument(0).as<double>(), argument(1).as<double>()}});
  if (name == "builtins.range" || name == "builtins.xrange")
    return Tagged("python.range", Tuple{call.arguments});
  if (name == "builtins.set" || name == "builtins.frozenset")
    return Tagged("python." + name.substr(9), call.arguments.empty() ? List() : sequence_of(argument(0)));
  // Lightning stores its hyperparameters in an AttributeDict.
  if (name.ends_with(".AttributeDict") && name.find("lightning") != std::string::npos)
    return entries_of(call);
  if (auto path = path_of(call)) return path;
  return collection_of(call);
}

std::optional<Value> numpy_value_of(const PickledCall& call, ForeignFile& file) {
  if (!call.name.starts_with("numpy.")) return std::nullopt;
  const auto argument = [&](std::size_t position) -> const Value& {
    return argument_of(call.arguments, position);
  };
  if (call.name == "numpy.dtype") return descriptor_of(call);
  if (call.name.ends_with(".multiarray.scalar")) {
    const std::string bytes = raw_bytes_of(argument(1));
    return Tagged("numpy.scalar", Tuple{{untagged(argument(0), "numpy.dtype"), Tuple{}, to_bytes(bytes)}});
  }
  if (call.name.ends_with(".numeric._frombuffer") && call.arguments.size() == 4)
    return array_of(argument(1), argument(2), argument(3) == Value("F"), argument(0), file);
  if (!call.name.ends_with(".multiarray._reconstruct") || !call.state ||
      argument(0) != Value(Tagged(global_tag, "numpy.ndarray")))
    return std::nullopt;
  const List& state = sequence_of(*call.state);
  return array_of(argument_of(state, 2), argument_of(state, 1), argument_of(state, 3).as<bool>(),
                  argument_of(state, 4), file);
}

}  // namespace ckpt::internal
