#include "formats/pt/pickle.hpp"

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "formats/fail.hpp"
#include "formats/native/limits.hpp"

namespace ckpt::internal {
namespace {

using NodeKind = PickleNode::Kind;
using Nodes = std::vector<PickleNode*>;

// Decodes a little-endian two's complement integer. One that does not fit 64 bits becomes a tagged node.
Value integer_of(std::string bytes) {
  const bool is_negative = !bytes.empty() && bytes.back() & 0x80;
  const char extension = is_negative ? '\xff' : '\0';
  while (bytes.size() > 8 && bytes.back() == extension &&
         (bytes[bytes.size() - 2] & 0x80) == (extension & 0x80))
    bytes.pop_back();
  if (bytes.size() > 8) return Tagged("python.int", to_bytes(bytes));
  bytes.resize(8, extension);
  return source_of(std::move(bytes))->number<std::int64_t>(0);
}

Value integer_from_digits(std::string_view digits) {
  if (digits == "00" || digits == "01") return digits == "01";
  if (digits.ends_with('L')) digits.remove_suffix(1);
  const bool is_negative = digits.starts_with('-');
  digits.remove_prefix(is_negative ? 1 : 0);
  if (digits.empty() || digits.find_first_not_of("0123456789") != std::string_view::npos)
    fail(ErrorCode::damaged, "an integer is not a number");
  std::string bytes(digits.size() / 2 + 1, '\0');
  for (const char digit : digits) {
    int carry = is_negative ? '0' - digit : digit - '0';
    for (char& byte : bytes) {
      carry += 10 * static_cast<std::uint8_t>(byte);
      byte = static_cast<char>(carry);
      carry >>= 8;
    }
  }
  return integer_of(std::move(bytes));
}

// Interprets a pickle's opcodes, but builds PickleNodes instead of Python objects. Each of the four functions
// that run() tries returns false if the opcode is not one of its own.
class PickleMachine {
 public:
  explicit PickleMachine(Cursor& cursor) : cursor_(cursor), start_(cursor.position()) {}

  Pickle run() && {
    for (Op op = next_op(); op != Op::stop; op = next_op()) {
      if (!push_scalar(op) && !build_container(op) && !build_object(op) && !use_stack_or_memo(op))
        fail(ErrorCode::damaged, "the opcode {:#04x} is not supported", static_cast<int>(op));
      if (stack_.size() + marks_.size() + memo_.size() + pickle_.nodes.size() + links_ >
          limits::pickle_objects)
        fail(ErrorCode::unsupported, "it has over {} objects", limits::pickle_objects);
    }
    pickle_.root = pop();
    pickle_.bytes = cursor_.position() - start_;
    return std::move(pickle_);
  }

 private:
  Op next_op() { return static_cast<Op>(cursor_.number<std::uint8_t>()); }

  template <typename Length>
  std::string_view length_prefixed() {
    const std::uint64_t size = cursor_.number<Length>();
    if (cursor_.position() - start_ + std::min(size, cursor_.remaining()) > limits::index_bytes)
      fail(ErrorCode::unsupported, "it has over {} bytes apart from its tensors", limits::index_bytes);
    return cursor_.take(size);
  }

  std::string line() {
    std::string text;
    for (char next = 0; (next = cursor_.number<char>()) != '\n'; text += next) {
      if (text.size() > 4400) fail(ErrorCode::damaged, "a name or a number has no end");
    }
    return text;
  }

  bool push(PickleNode node) {
    stack_.push_back(&pickle_.nodes.emplace_back(std::move(node)));
    return true;
  }
  bool push(Value scalar) { return push(PickleNode{.scalar = std::move(scalar)}); }

  PickleNode* top() {
    if (stack_.size() <= (marks_.empty() ? 0 : marks_.back()))
      fail(ErrorCode::damaged, "an opcode lacks its operand");
    return stack_.back();
  }

  PickleNode* pop() {
    PickleNode* node = top();
    stack_.pop_back();
    return node;
  }

  Nodes pop(std::size_t count) {
    Nodes nodes(count);
    while (count > 0) nodes[--count] = pop();
    links_ += nodes.size();
    return nodes;
  }

  Nodes pop_to_mark() {
    if (marks_.empty()) fail(ErrorCode::damaged, "an opcode lacks its mark");
    Nodes nodes = pop(stack_.size() - marks_.back());
    marks_.pop_back();
    return nodes;
  }

  bool push_scalar(Op op) {
    switch (op) {
      case Op::none:
        return push(Value());
      case Op::newtrue:
      case Op::newfalse:
        return push(Value(op == Op::newtrue));
      case Op::binint:
        return push(Value(cursor_.number<std::int32_t>()));
      case Op::binint1:
        return push(Value(cursor_.number<std::uint8_t>()));
      case Op::binint2:
        return push(Value(cursor_.number<std::uint16_t>()));
      case Op::text_int:
      case Op::text_long:
        return push(integer_from_digits(line()));
      case Op::long1:
        return push(integer_of(std::string(length_prefixed<std::uint8_t>())));
      case Op::long4:
        return push(integer_of(std::string(length_prefixed<std::uint32_t>())));
      case Op::binfloat:
        return push(Value(std::bit_cast<double>(__builtin_bswap64(cursor_.number<std::uint64_t>()))));
      case Op::short_binstring:
      case Op::short_binunicode:
        return push(Value(std::string(length_prefixed<std::uint8_t>())));
      case Op::binstring:
      case Op::binunicode:
        return push(Value(std::string(length_prefixed<std::uint32_t>())));
      case Op::binunicode8:
        return push(Value(std::string(length_prefixed<std::uint64_t>())));
      case Op::short_binbytes:
        return push(Value(to_bytes(length_prefixed<std::uint8_t>())));
      case Op::binbytes:
        return push(Value(to_bytes(length_prefixed<std::uint32_t>())));
      case Op::binbytes8:
        return push(Value(to_bytes(length_prefixed<std::uint64_t>())));
      case Op::bytearray8:
        return push(Value(Tagged("python.bytearray", to_bytes(length_prefixed<std::uint64_t>()))));
      default:
        return false;
    }
  }

  bool add_items(const Nodes& items) {
    PickleNode& target = *top();
    if (target.kind != NodeKind::list && target.kind != NodeKind::set && target.kind != NodeKind::call)
      fail(ErrorCode::damaged, "items are added to something that is not a list");
    target.items.insert(target.items.end(), items.begin(), items.end());
    return true;
  }

  bool add_entries(const Nodes& entries) {
    PickleNode& target = *top();
    if (entries.size() % 2 != 0 || (target.kind != NodeKind::dict && target.kind != NodeKind::call))
      fail(ErrorCode::damaged, "entries are added to something that is not a dict");
    target.entries.insert(target.entries.end(), entries.begin(), entries.end());
    return true;
  }

  bool build_container(Op op) {
    const auto container = [&](NodeKind kind, Nodes items = {}) {
      return push({.kind = kind, .items = std::move(items)});
    };
    switch (op) {
      case Op::empty_list:
        return container(NodeKind::list);
      case Op::empty_dict:
        return container(NodeKind::dict);
      case Op::empty_set:
        return container(NodeKind::set);
      case Op::empty_tuple:
        return container(NodeKind::tuple);
      case Op::tuple1:
        return container(NodeKind::tuple, pop(1));
      case Op::tuple2:
        return container(NodeKind::tuple, pop(2));
      case Op::tuple3:
        return container(NodeKind::tuple, pop(3));
      case Op::tuple:
        return container(NodeKind::tuple, pop_to_mark());
      case Op::list:
        return container(NodeKind::list, pop_to_mark());
      case Op::frozenset:
        return container(NodeKind::frozenset, pop_to_mark());
      case Op::binpersid:
        return container(NodeKind::persistent, pop(1));
      case Op::append:
        return add_items(pop(1));
      case Op::appends:
      case Op::additems:
        return add_items(pop_to_mark());
      case Op::setitem:
        return add_entries(pop(2));
      case Op::setitems:
        return add_entries(pop_to_mark());
      case Op::dict: {
        const Nodes entries = pop_to_mark();
        return container(NodeKind::dict) && add_entries(entries);
      }
      default:
        return false;
    }
  }

  bool push_global(const std::string& module, const std::string& name) {
    if (module.size() + name.size() > 4400) fail(ErrorCode::damaged, "a name has no end");
    return push(
        {.kind = NodeKind::global, .scalar = (module == "__builtin__" ? "builtins" : module) + "." + name});
  }

  bool push_call(PickleNode* callee, PickleNode* arguments) {
    return push({.kind = NodeKind::call, .callee = callee, .arguments = arguments});
  }

  bool push_instance(PickleNode* type, Nodes arguments) {
    push({.kind = NodeKind::tuple, .items = std::move(arguments)});
    return push_call(type, pop());
  }

  bool build_object(Op op) {
    if (op == Op::global || op == Op::inst) {
      const std::string module = line();
      push_global(module, line());
      if (op == Op::global) return true;
      PickleNode* type = pop();
      return push_instance(type, pop_to_mark());
    }
    if (op == Op::stack_global) {
      const Nodes names = pop(2);
      return push_global(names[0]->scalar.as<std::string>(), names[1]->scalar.as<std::string>());
    }
    if (op == Op::reduce || op == Op::newobj || op == Op::newobj_ex) {
      const Nodes parts = pop(op == Op::newobj_ex ? 3 : 2);
      return op == Op::newobj_ex ? push_instance(parts[0], {parts[1], parts[2]})
                                 : push_call(parts[0], parts[1]);
    }
    if (op == Op::obj) {
      const Nodes parts = pop_to_mark();
      if (parts.empty()) fail(ErrorCode::damaged, "an object lacks its class");
      return push_instance(parts[0], {parts.begin() + 1, parts.end()});
    }
    if (op != Op::build) return false;
    PickleNode* state = pop();
    top()->state = state;
    return true;
  }

  bool memo_get(std::uint32_t key) {
    const auto found = memo_.find(key);
    if (found == memo_.end()) fail(ErrorCode::damaged, "it refers to an object that it has not stored");
    stack_.push_back(found->second);
    return true;
  }

  bool memo_put(std::uint32_t key) {
    memo_.insert_or_assign(key, top());
    return true;
  }

  bool use_stack_or_memo(Op op) {
    switch (op) {
      case Op::proto:
        cursor_.skip(1);
        return true;
      case Op::frame:
        cursor_.skip(8);
        return true;
      case Op::mark:
        marks_.push_back(stack_.size());
        return true;
      case Op::pop:
        pop();
        return true;
      case Op::pop_mark:
        pop_to_mark();
        return true;
      case Op::dup:
        stack_.push_back(top());
        return true;
      case Op::binget:
        return memo_get(cursor_.number<std::uint8_t>());
      case Op::long_binget:
        return memo_get(cursor_.number<std::uint32_t>());
      case Op::binput:
        return memo_put(cursor_.number<std::uint8_t>());
      case Op::long_binput:
        return memo_put(cursor_.number<std::uint32_t>());
      case Op::memoize:
        return memo_put(static_cast<std::uint32_t>(memo_.size()));
      default:
        return false;
    }
  }

  Cursor& cursor_;
  std::uint64_t start_;
  Pickle pickle_;
  Nodes stack_;
  std::vector<std::size_t> marks_;
  std::unordered_map<std::uint32_t, PickleNode*> memo_;
  std::uint64_t links_ = 0;
};

}  // namespace

Pickle parse_pickle(Cursor& cursor) {
  try {
    return PickleMachine(cursor).run();
  } catch (const Error& error) {
    fail(error.code() == ErrorCode::mismatch ? ErrorCode::damaged : error.code(),
         "the pickle, at byte {}: {}", cursor.position(), error.what());
  }
}

}  // namespace ckpt::internal
