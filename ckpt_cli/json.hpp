#pragma once

#include <optional>
#include <vector>

#include "api/json.hpp"
#include "ckpt/store.hpp"

namespace ckpt::cli {

using internal::Json;

void print_json(const Json& json, int indent = 2);

// Every checkpoint gets the same fields. They are null if there is no manifest to read them from.
Json to_json(const CheckpointInfo& info);
Json to_json(const std::vector<CheckpointInfo>& infos);

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

}  // namespace ckpt::cli
