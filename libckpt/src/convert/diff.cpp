#include "convert/diff.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "convert/parts.hpp"
#include "convert/progress.hpp"
#include "formats/fail.hpp"
#include "formats/pt/pt.hpp"
#include "formats/tree/cast.hpp"
#include "formats/tree/layout.hpp"
#include "formats/tree/numbers.hpp"
#include "formats/tree/walk.hpp"
#include "store/usual_layout.hpp"

namespace ckpt {

using namespace internal;

namespace {

bool names_generator(const Key& key) {
  const std::string path = to_string(key), name = path.substr(path.rfind('.') + 1);
  return name == "rng" || name.ends_with("_rng") || name.find("rng_state") != std::string::npos ||
         name.starts_with("random_state");
}

// A generator that a trainer tracks is stored as bytes or JSON text, under a name of the trainer's choice.
bool is_generator(const Value& value) {
  constexpr std::size_t bytes_of_cpu_generator = 5056;
  if (const auto* bytes = value.get_if<Bytes>()) return bytes->size() == bytes_of_cpu_generator;
  if (const auto* text = value.get_if<std::string>())
    return text->starts_with("{\"bit_generator\"") || text->starts_with("[3,[");
  const Value* object = content_if(value, "python.object");
  const Value* type = object && object->get_if<Map>() ? object->as<Map>().find("class") : nullptr;
  const std::string name = type && type->get_if<std::string>() ? type->as<std::string>() : "";
  return name == "random.Random" || name.starts_with("numpy.random.") || name == "torch._C.Generator";
}

// The state of a generator is never a float, so this is a weight or a buffer that happens to have such a
// name.
bool is_float_tensor(const Value& value) {
  const auto* tensor = value.get_if<SavedTensor>();
  return tensor && can_cast(tensor->dtype);
}

bool is_generator(const Key& key, const Value& value) {
  return is_generator(value) || (names_generator(key) && !is_float_tensor(value));
}

Value without_generators(const Value& value) {
  if (const auto* tagged = value.get_if<Tagged>())
    return Tagged(tagged->tag(), without_generators(tagged->value()));
  const Map* map = value.get_if<Map>();
  if (!map)
    return map_children(value,
                        [](const Value& it) { return is_generator(it) ? Value() : without_generators(it); });
  Map rest;
  for (const auto& [key, child] : *map) {
    if (!is_generator(key, child)) rest.set(key, without_generators(child));
  }
  return rest;
}

// One of the two checkpoints that are compared, with its leaves by path.
struct Side {
  Side(const Checkpoint& checkpoint, const DiffOptions& options, bool skip_rng)
      : contents(Contents::of(checkpoint)) {
    const Map selected = select_parts(usual_layout(contents).state, options.only, contents.info.id);
    std::set<std::string> ignored;
    for (const auto& [key, part] : selected) {
      const bool is_rng = is_generator(key, part);
      const bool is_asked_for = std::ranges::any_of(options.only, [&](const std::string& it) {
        return names_generator(it) || (is_rng && it.starts_with(to_string(key)));
      });
      const bool skips_rng = skip_rng && !is_asked_for;
      if (is_kept_for_export(part) || (skips_rng && is_rng)) continue;
      for_each_leaf(with_plain_types(skips_rng ? without_generators(part) : part, ignored), to_string(key),
                    [&](const std::string& path, const Value& leaf) {
                      std::string name = path;
                      while (!leaves.emplace(name, leaf).second)
                        name += "'";  // The keys 1 and "1" have the same path.
                      names.push_back(std::move(name));
                    });
    }
  }

  ByteSpan read(const SavedTensor& tensor, std::uint64_t first, std::size_t count) {
    buffer.resize(count * size_of(tensor.dtype));
    with_context(contents.info.id, [&] { contents.read(tensor, first * size_of(tensor.dtype), buffer); });
    return buffer;
  }

  Contents& contents;
  std::vector<std::string> names;
  std::map<std::string, Value> leaves;
  Bytes buffer;
};

double largest_change_in(DType first_type, ByteSpan first, DType second_type, ByteSpan second) {
  double largest = 0;
  const std::size_t first_width = number_width(first_type), second_width = number_width(second_type);
  for (std::size_t index = 0; index < first.size() / first_width; ++index) {
    const double a = read_number(first_type, &first[index * first_width]);
    const double b = read_number(second_type, &second[index * second_width]);
    if (a == b || (std::isnan(a) && std::isnan(b))) continue;
    if (std::isnan(a - b)) return a - b;
    largest = std::max(largest, std::abs(a - b));
  }
  return largest;
}

// Returns whether the tensors differ. If it compares their numbers, it puts the largest change in
// `difference`.
bool compare_tensors(Side& first, const SavedTensor& a, Side& second, const SavedTensor& b, const Tick& tick,
                     Difference& difference) {
  constexpr std::size_t per_read = std::size_t{1} << 20;
  const std::uint64_t elements = element_count(a.shape);
  bool differs = a.dtype != b.dtype;
  if (a.shape != b.shape || (!differs && a.hash != Hash128{} && a.hash == b.hash)) {
    tick(byte_size(a.dtype, a.shape));
    return a.shape != b.shape;
  }
  const bool are_numbers =
      is_numeric(a.dtype) && is_numeric(b.dtype) &&
      size_of(a.dtype) / number_width(a.dtype) == size_of(b.dtype) / number_width(b.dtype);
  double largest = 0;
  for (std::uint64_t done = 0; done < elements; done += per_read) {
    const std::size_t count = std::min<std::uint64_t>(per_read, elements - done);
    const ByteSpan from = first.read(a, done, count), to = second.read(b, done, count);
    tick(from.size());
    if (a.dtype == b.dtype && std::memcmp(from.data(), to.data(), from.size()) == 0) continue;
    differs = true;
    const double change = are_numbers ? largest_change_in(a.dtype, from, b.dtype, to) : 0;
    largest = std::isnan(change) ? std::abs(change) : std::max(largest, change);
  }
  if (are_numbers) difference.largest_change = largest;
  return differs;
}

}  // namespace

std::vector<Difference> diff(const Checkpoint& first, const Checkpoint& second, const DiffOptions& options) {
  return diff_states(first, second, options, false);
}

std::vector<Difference> internal::diff_states(const Checkpoint& first, const Checkpoint& second,
                                              const DiffOptions& options, bool skip_rng) {
  Side a(first, options, skip_rng), b(second, options, skip_rng);
  std::uint64_t total = 0;
  for (const auto& [name, leaf] : a.leaves) total += b.leaves.contains(name) ? tensor_bytes_in(leaf) : 0;
  const Tick tick =
      ticks_toward(total + a.contents.bytes_to_check() + b.contents.bytes_to_check(), options.progress);
  for (const Side* side : {&a, &b}) with_context(side->contents.info.id, [&] { side->contents.check(tick); });
  std::vector<Difference> differences;
  for (const std::string& name : a.names) {
    const Value& leaf = a.leaves.at(name);
    Difference difference{name, describe(leaf)};
    if (const auto other = b.leaves.find(name); other != b.leaves.end()) {
      difference.second = describe(other->second);
      const auto *from = leaf.get_if<SavedTensor>(), *to = other->second.get_if<SavedTensor>();
      if (from && to ? !compare_tensors(a, *from, b, *to, tick, difference) : leaf == other->second) continue;
    }
    differences.push_back(std::move(difference));
  }
  for (const std::string& name : b.names) {
    if (!a.leaves.contains(name)) differences.push_back({name, std::nullopt, describe(b.leaves.at(name))});
  }
  return differences;
}

}  // namespace ckpt
