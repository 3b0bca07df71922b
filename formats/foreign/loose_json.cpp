#include "formats/foreign/loose_json.hpp"

#include <array>
#include <limits>

#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "formats/native/sealed_json.hpp"

namespace ckpt::internal {
namespace {

// The JSON parser rejects NaN, Infinity and -Infinity. So each word is first replaced by a number in a
// spelling that nobody uses, and TreeBuilder turns that back into the value.
struct NonFinite {
  std::string_view word;
  std::string_view number;
  double value;
};
constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr std::array non_finite{NonFinite{"NaN", "0.0E-0001", std::numeric_limits<double>::quiet_NaN()},
                                NonFinite{"-Infinity", "0.0E-0002", -infinity},
                                NonFinite{"Infinity", "0.0E-0003", infinity}};

std::string with_numbers_only(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  for (bool in_string = false; !text.empty();) {
    std::size_t length = in_string && text[0] == '\\' ? 2 : 1;
    std::string_view piece = text.substr(0, length);
    if (text[0] == '"') in_string = !in_string;
    for (const NonFinite& it : non_finite) {
      if (in_string || !text.starts_with(it.word)) continue;
      piece = it.number;
      length = it.word.size();
    }
    result += piece;
    text.remove_prefix(std::min(length, text.size()));
  }
  return result;
}

class TreeBuilder final : public Json::json_sax_t {
 public:
  bool null() override { return add({}); }
  bool boolean(bool flag) override { return add(flag); }
  bool number_integer(std::int64_t number) override { return add(number); }
  bool string(std::string& text) override { return add(std::move(text)); }
  bool binary(Json::binary_t& /*bytes*/) override { return false; }
  bool start_object(std::size_t /*size*/) override { return open(Map{}); }
  bool start_array(std::size_t /*size*/) override { return open(List{}); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool number_unsigned(std::uint64_t number) override {
    return number >> 63 ? add(static_cast<double>(number)) : add(number);
  }

  bool number_float(double number, const std::string& text) override {
    for (const NonFinite& it : non_finite) {
      if (text == it.number) return add(it.value);
    }
    return add(number);
  }

  bool key(std::string& name) override {
    if (std::get<Map>(open_.back().children).find(name))
      fail(ErrorCode::damaged, "its JSON has the key '{}' twice", name);
    open_.back().key = std::move(name);
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    fail(ErrorCode::damaged, "its JSON is broken or cut short near byte {}", position);
  }

  Value root;

 private:
  struct Container {
    std::variant<Map, List> children;
    std::string key{};
  };

  bool add(Value value) {
    if (++nodes_ > limits::tree_nodes)
      fail(ErrorCode::unsupported, "its JSON has over {} values", limits::tree_nodes);
    if (open_.empty()) {
      root = std::move(value);
    } else if (auto* map = std::get_if<Map>(&open_.back().children)) {
      map->set(std::move(open_.back().key), std::move(value));
    } else {
      std::get<List>(open_.back().children).push_back(std::move(value));
    }
    return true;
  }

  bool open(std::variant<Map, List> children) {
    if (std::ssize(open_) == limits::tree_depth / 2)
      fail(ErrorCode::unsupported, "its JSON is nested too deeply");
    open_.push_back({std::move(children)});
    return true;
  }

  bool close() {
    Value value = std::visit([](auto& it) { return Value(std::move(it)); }, open_.back().children);
    open_.pop_back();
    return add(std::move(value));
  }

  std::vector<Container> open_;
  std::uint64_t nodes_ = 0;
};

}  // namespace

Value parse_loose_json(std::string_view text) {
  TreeBuilder builder;
  Json::sax_parse(with_numbers_only(text), &builder);
  return std::move(builder.root);
}

}  // namespace ckpt::internal
