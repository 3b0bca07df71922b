#include "pipeline/scattered.hpp"

#include "formats/tree/tagged.hpp"

namespace ckpt::internal {

bool is_scattered(const Value& tree) {
  return contains_tag(tree, partial_tag) || contains_tag(tree, boxes_tag);
}

Value union_of(const Value& first, const Value& second) {
  if (!first.get_if<Map>() || !second.get_if<Map>()) return first;
  Map joined = first.as<Map>();
  for (const auto& [key, value] : second.as<Map>())
    joined.set(key, joined.find(key) ? union_of(joined.at(key), value) : value);
  return joined;
}

}  // namespace ckpt::internal
