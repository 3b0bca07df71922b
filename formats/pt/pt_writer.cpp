#include <algorithm>
#include <bit>
#include <map>

#include "formats/fail.hpp"
#include "formats/pt/pt.hpp"
#include "formats/pt/unpickle.hpp"
#include "formats/pt/zip.hpp"
#include "formats/text/escape.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/walk.hpp"

namespace ckpt::internal {
namespace {

// Returns whether Python can use the value as a dict key or a set member once it is loaded.
bool is_hashable(const Value& value) {
  if (const auto* tuple = value.get_if<Tuple>()) return std::ranges::all_of(tuple->items, is_hashable);
  const auto* tagged = value.get_if<Tagged>();
  if (!tagged) return !value.get_if<List>() && !value.get_if<Map>();
  const std::string& tag = tagged->tag();
  if (tag == "python.int") return tagged->value().as<Bytes>().size() < 256;
  return tag == "torch.Size" || tag == "torch.dtype" || tag == "torch.device" || tag == "python.complex";
}

// Pickles a tree in protocol 2, using only the opcodes and names that torch.load(weights_only=True) accepts.
class Pickler {
 public:
  explicit Pickler(const Value& tree) {
    put(Op::proto);
    bytes += '\2';
    write(tree);
    put(Op::stop);
  }

  std::string bytes;
  std::vector<SavedTensor> storages;

 private:
  using Writer = std::function<void()>;

  void put(Op op) { bytes += static_cast<char>(op); }

  void write(const Value& value) {
    std::visit(Overloaded{[&](std::monostate) { put(Op::none); },
                          [&](bool flag) { put(flag ? Op::newtrue : Op::newfalse); },
                          [&](std::int64_t number) { write_integer(std::as_bytes(std::span(&number, 1))); },
                          [&](double number) {
                            put(Op::binfloat);
                            append_number(bytes, __builtin_bswap64(std::bit_cast<std::uint64_t>(number)));
                          },
                          [&](const std::string& text) {
                            if (is_utf8(text, true)) {
                              write_text(text);
                            } else {
                              write_bytes(bytes_of(text));
                            }
                          },
                          [&](const Bytes& data) { write_bytes(data); },
                          [&](const List& items) {
                            put(Op::empty_list);
                            write_marked(items, Op::appends);
                          },
                          [&](const Tuple& tuple) { write_marked(tuple.items, Op::tuple); },
                          [&](const Map&) { write_dict(value); },
                          [&](const Tagged& tagged) { write_tagged(tagged); },
                          [&](const SavedTensor& tensor) { write_tensor(tensor); },
                          [&](const TensorView&) {
                            fail(ErrorCode::invalid_argument, "a tensor in memory can't be exported");
                          }},
               value.node());
  }

  void write_integer(ByteSpan little_endian) {
    put(Op::long1);
    append_number(bytes, static_cast<std::uint8_t>(little_endian.size()));
    bytes += as_text(little_endian);
  }

  void write_text(std::string_view text) {
    put(Op::binunicode);
    append_number(bytes, static_cast<std::uint32_t>(text.size()));
    bytes += text;
  }

  void write_bytes(ByteSpan data) {
    std::string latin1;
    for (const std::byte byte : data) {
      const auto code = static_cast<std::uint8_t>(byte);
      if (code >= 0x80) latin1 += static_cast<char>(0xc0 | code >> 6);
      latin1 += static_cast<char>(code >= 0x80 ? code & 0xbf : code);
    }
    call("_codecs", "encode", {latin1, "latin1"});
  }

  void write_marked(const List& items, Op end) {
    put(Op::mark);
    for (const Value& item : items) write(item);
    put(end);
  }

  // PyTorch keeps a module's metadata in an attribute of an OrderedDict, and not in an entry.
  void write_dict(const Value& dict) {
    const Value* metadata = dict.as<Map>().find(module_metadata_key);
    if (!metadata || !is_module_metadata(*metadata)) {
      put(Op::empty_dict);
      return write_entries(dict);
    }
    Map entries;
    for (const auto& [key, value] : dict.as<Map>()) {
      if (&value != metadata) entries.set(key, value);
    }
    write(Tagged("python.OrderedDict", std::move(entries)));
    write(Map{{module_metadata_key, metadata->as<Tagged>().value()}});
    put(Op::build);
  }

  void write_entries(const Value& dict) {
    put(Op::mark);
    if (const auto* map = dict.get_if<Map>()) {
      for (const auto& [key, value] : *map) {
        std::visit([&](const auto& it) { write(it); }, key);
        write(value);
      }
    } else {
      for (const Value& pair : untagged(dict, "python.dict").as<List>()) {
        for (const std::size_t part : {0, 1}) write(argument_of(sequence_of(pair), part));
      }
    }
    put(Op::setitems);
  }

  void global(std::string_view module, std::string_view name) {
    bytes += fmt::format("c{}\n{}\n", module, name);
  }

  void call(std::string_view module, std::string_view name, const Writer& write_arguments) {
    global(module, name);
    put(Op::mark);
    write_arguments();
    put(Op::tuple);
    put(Op::reduce);
  }

  void call(std::string_view module, std::string_view name, const List& arguments) {
    call(module, name,
         Writer([&] { std::ranges::for_each(arguments, [&](const Value& it) { write(it); }); }));
  }

  // Writes the storage, offset, shape and strides that a tensor's _rebuild function takes first. Tied tensors
  // share their storage.
  void write_view(const SavedTensor& data, DType dtype, const Shape& shape) {
    const auto [key, is_new] = keys_.try_emplace(data.id, storages.size());
    if (is_new) storages.push_back(data);
    const auto typed = storage_of_dtype(dtype);
    put(Op::mark);
    write("storage");
    if (typed) {
      global("torch", *typed);
    } else {
      global("torch.storage", "UntypedStorage");
    }
    write(std::to_string(key->second));
    write("cpu");
    write(byte_size(data.dtype, data.shape) / (typed ? size_of(dtype) : 1));
    put(Op::tuple);
    put(Op::binpersid);
    write(0);
    for (const Shape& numbers : {shape, strides_of({.shape = shape})})
      write(Tuple{List(numbers.begin(), numbers.end())});
  }

  void write_no_gradient_or_hooks() {
    write(false);
    call("collections", "OrderedDict", List{});
  }

  void write_tensor(const SavedTensor& tensor) {
    const bool is_typed = storage_of_dtype(tensor.dtype).has_value();
    call("torch._utils", is_typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3", Writer([&] {
           write_view(tensor, tensor.dtype, tensor.shape);
           write_no_gradient_or_hooks();
           if (!is_typed) global("torch", name_of(tensor.dtype));
         }));
  }

  void write_quantized(const Map& parts) {
    const auto dtype = dtype_named(parts.at("dtype").as<std::string>());
    const Shape shape = shape_of(parts.at("shape"));
    if (!dtype || !checked_byte_size(*dtype, shape))
      fail(ErrorCode::mismatch, "a quantized tensor has no such dtype or shape");
    call("torch._utils", "_rebuild_qtensor", Writer([&] {
           write_view(parts.at("bytes").as<SavedTensor>(), *dtype, shape);
           put(Op::mark);
           global("torch", parts.find("axis") ? "per_channel_affine" : "per_tensor_affine");
           for (const char* name : {"scale", "zero_point", "axis"}) {
             if (const Value* part = parts.find(name)) write(*part);
           }
           put(Op::tuple);
           write_no_gradient_or_hooks();
         }));
  }

  void write_sparse(const std::string& layout, const Map& parts) {
    const Value size = Tagged("torch.Size", parts.at("shape"));
    call("torch._utils", "_rebuild_sparse_tensor", Writer([&] {
           call("torch.serialization", "_get_layout", List{layout});
           write(layout == "torch.sparse_coo"
                     ? Tuple{{parts.at("indices"), parts.at("values"), size, parts.at("coalesced")}}
                     : Tuple{{parts.at("compressed_indices"), parts.at("plain_indices"), parts.at("values"),
                              size}});
         }));
  }

  static bool has_hashable_keys(const Value& dict) {
    return dict.get_if<Map>() ||
           std::ranges::all_of(untagged(dict, "python.dict").as<List>(), [](const Value& pair) {
             return is_hashable(argument_of(sequence_of(pair), 0));
           });
  }

  void write_tagged(const Tagged& tagged) {
    const std::string& tag = tagged.tag();
    const Value& value = tagged.value();
    if (tag == "torch.quantized") return write_quantized(value.as<Map>());
    if (tag.starts_with("torch.sparse_")) return write_sparse(tag, value.as<Map>());
    if (tag == "torch.Size" || tag == "torch.device") return call("torch", tag.substr(6), List{value});
    if (tag == "torch.dtype" && dtype_named(value.as<std::string>()))
      return global("torch", value.as<std::string>());
    if (tag == "python.int" && value.as<Bytes>().size() < 256) return write_integer(value.as<Bytes>());
    if (tag == "python.complex") return call("builtins", "complex", sequence_of(value));
    if (tag == "python.bytearray") return call("builtins", "bytearray", List{value});
    if (tag == "python.set" && std::ranges::all_of(value.as<List>(), is_hashable))
      return call("builtins", "set", List{value});
    if (tag == "python.Counter" && has_hashable_keys(value))
      return call("collections", "Counter", List{value});
    if (tag == "python.dict" && has_hashable_keys(tagged)) {
      put(Op::empty_dict);
      return write_entries(tagged);
    }
    if (tag == "python.OrderedDict" && has_hashable_keys(value)) {
      call("collections", "OrderedDict", List{});
      return write_entries(value);
    }
    write(Map{{exported_tag_key, tag}, {"value", value}});
  }

  std::map<std::size_t, std::size_t> keys_;
};

}  // namespace

void write_pt(const Value& tree, const ReadTensor& read, const Sink& sink) {
  const Pickler pickler(tree);
  ZipWriter archive(sink);
  archive.add("archive/data.pkl", pickler.bytes);
  archive.add("archive/byteorder", "little");
  Bytes buffer;
  for (std::size_t key = 0; key < pickler.storages.size(); ++key) {
    const SavedTensor& tensor = pickler.storages[key];
    archive.add(fmt::format("archive/data/{}", key), byte_size(tensor.dtype, tensor.shape),
                [&](const Sink& entry) { stream_tensor(tensor, read, buffer, entry); });
  }
  archive.add("archive/version", "3\n");
  archive.finish();
}

}  // namespace ckpt::internal
