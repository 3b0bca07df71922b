#pragma once

#include <deque>
#include <string>
#include <vector>

#include "ckpt/value.hpp"
#include "formats/foreign/byte_source.hpp"

// This parser treats a pickle as data. The names in it stay text: nothing is looked up, and nothing is
// called.
namespace ckpt::internal {

// The opcodes, under the names of Python's pickletools.
// clang-format off
enum class Op : std::uint8_t {
  mark = '(', stop = '.', pop = '0', pop_mark = '1', dup = '2', text_int = 'I', binint = 'J',
  binint1 = 'K', text_long = 'L', binint2 = 'M', none = 'N', binpersid = 'Q', reduce = 'R', binstring = 'T',
  short_binstring = 'U', binunicode = 'X', append = 'a', build = 'b', global = 'c', dict = 'd', empty_dict = '}',
  appends = 'e', binget = 'h', inst = 'i', long_binget = 'j', list = 'l', empty_list = ']', obj = 'o', binput = 'q',
  long_binput = 'r', setitem = 's', tuple = 't', empty_tuple = ')', setitems = 'u', binfloat = 'G', binbytes = 'B',
  short_binbytes = 'C', proto = 0x80, newobj, ext1, ext2, ext4, tuple1, tuple2, tuple3, newtrue, newfalse, long1,
  long4, short_binunicode, binunicode8, binbytes8, empty_set, additems, frozenset, newobj_ex, stack_global, memoize,
  frame, bytearray8,
};
// clang-format on

// One object of a pickle. Several nodes may point to the same node, and a node may contain itself.
struct PickleNode {
  enum class Kind : std::uint8_t { scalar, list, tuple, dict, set, frozenset, global, call, persistent };

  Kind kind = Kind::scalar;
  Value scalar{};  // for a global, "module.name"

  // The items of a container, the items appended to a call's result, or the one value of a persistent id.
  std::vector<PickleNode*> items{};

  std::vector<PickleNode*> entries{};  // keys and values, alternating
  PickleNode* callee = nullptr;
  PickleNode* arguments = nullptr;
  PickleNode* state = nullptr;
};

struct Pickle {
  std::deque<PickleNode> nodes;
  const PickleNode* root = nullptr;
  std::uint64_t bytes = 0;
};

// Parses a pickle of protocol 1 to 5, and leaves the cursor just after its end.
Pickle parse_pickle(Cursor& cursor);

}  // namespace ckpt::internal
