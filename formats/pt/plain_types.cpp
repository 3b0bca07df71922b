#include "formats/native/tree_codec.hpp"
#include "formats/pt/pt.hpp"
#include "formats/pt/unpickle.hpp"
#include "formats/tree/dtype_traits.hpp"
#include "formats/tree/numbers.hpp"
#include "formats/tree/walk.hpp"

namespace ckpt::internal {
namespace {

std::optional<Value> number_of_scalar(const List& fields) {
  const auto dtype = dtype_of_descriptor(argument_of(fields, 0).as<std::string>());
  const auto& bytes = argument_of(fields, 2).as<Bytes>();
  if (!dtype || bytes.size() != size_of(*dtype) || number_width(*dtype) != bytes.size()) return std::nullopt;
  const double number = read_number(*dtype, bytes.data());
  if (*dtype == DType::boolean) return number != 0;
  if (traits_of(*dtype).kind == NumberKind::floating) return number;
  if (bytes.size() < 8) return static_cast<std::int64_t>(number);
  const auto wide = source_of(std::string(as_text(bytes)))->number<std::int64_t>(0);
  return wide < 0 && *dtype == DType::uint64 ? std::nullopt : std::optional<Value>(wide);
}

std::optional<Value> plain_value_of(const std::string& tag, const Value& value) try {
  if (tag == "numpy.ndarray" && value.get_if<SavedTensor>()) return value;
  if (tag == "numpy.scalar") return number_of_scalar(sequence_of(value));
  if (tag == "numpy.scalars") return argument_of(sequence_of(value), 1);
  if (tag == "python.deque") return argument_of(sequence_of(value), 0);
  if (tag == "python.defaultdict") return argument_of(sequence_of(value), 1);
  if (tag.starts_with("python.") && tag.ends_with("Path")) return value;
  return std::nullopt;
} catch (const Error&) {
  return std::nullopt;
}

}  // namespace

Value with_plain_types(const Value& tree, std::set<std::string>& replaced) {
  const auto* tagged = tree.get_if<Tagged>();
  if (!tagged)
    return map_children(tree, [&](const Value& child) { return with_plain_types(child, replaced); });
  if (tagged->tag() == packed_tag) {
    Value items = unpacked(tree);
    if (items.get_if<Tagged>()) replaced.insert(packed_tag);
    return items;
  }
  // What is inside these stays as it is, so that an import of the exported file can rebuild them.
  for (const char* tag :
       {"python.object", "python.global", "torch.subclass", "torch.sharded", "ckpt.missing"}) {
    if (tagged->tag() != tag) continue;
    replaced.insert(tag);
    return tree;
  }
  const Map* fields = tagged->tag() == "torch.Tensor" ? tagged->value().get_if<Map>() : nullptr;
  if (const Value* data = fields ? fields->find("data") : nullptr) {
    if (fields->find("class")) replaced.insert("subclass of torch.Tensor");
    return *data;
  }
  const auto plain = plain_value_of(tagged->tag(), tagged->value());
  if (!plain) return Tagged(tagged->tag(), with_plain_types(tagged->value(), replaced));
  replaced.insert(tagged->tag());
  return with_plain_types(*plain, replaced);
}

}  // namespace ckpt::internal
