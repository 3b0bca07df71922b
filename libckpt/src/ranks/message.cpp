#include "ranks/message.hpp"

#include "formats/fail.hpp"
#include "formats/native/tree_codec.hpp"

namespace ckpt::internal {
namespace {

constexpr const char* failure_tag = "failure";

}  // namespace

std::string pack(const Value& message) {
  WireWriter wire;
  write_tree(wire, message);
  return std::move(wire.bytes);
}

Value unpack(std::string_view bytes) {
  WireReader wire(bytes);
  return read_tree(wire,
                   [](std::uint64_t) -> SavedTensor { fail(ErrorCode::io, "a message holds a tensor"); });
}

Value failure_of(const std::exception_ptr& thrown) {
  const auto failure = [](ErrorCode code, const char* text) {
    return Tagged(failure_tag, List{static_cast<int>(code), text});
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    return failure(error.code(), error.what());
  } catch (const std::exception& error) {
    return failure(ErrorCode::rank_lost, error.what());
  } catch (...) {
    return failure(ErrorCode::rank_lost, "an unknown exception");
  }
}

const Value& throw_if_failure(const Value& message) {
  const auto* tagged = message.get_if<Tagged>();
  if (!tagged || tagged->tag() != failure_tag) return message;
  const List& fields = tagged->value().as<List>();
  throw Error(static_cast<ErrorCode>(fields.at(0).as<std::int64_t>()), fields.at(1).as<std::string>());
}

void throw_first_failure(const List& messages) {
  throw_if_failure(messages.at(0));
  for (std::size_t rank = 1; rank < messages.size(); ++rank)
    with_context(fmt::format("rank {}", rank), [&] { throw_if_failure(messages[rank]); });
}

Outcome outcome_of(const std::function<Value()>& action) {
  try {
    return {action()};
  } catch (...) {
    return {failure_of(std::current_exception()), std::current_exception()};
  }
}

}  // namespace ckpt::internal
