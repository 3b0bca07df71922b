#include "json.hpp"

#include <cstdio>
#include <string>
#include <utility>

#include "api/json.hpp"

namespace ckpt::cli {

// The output is ASCII, so that no name in it can send control codes to a terminal.
void print_json(const Json& json, int indent) {
  std::puts(json.dump(indent, ' ', true, Json::error_handler_t::replace).c_str());
}

Json to_json(const CheckpointInfo& info) {
  Json json = internal::metadata_to_json(info.metadata.value_or(Metadata{}));
  auto& fields = json.get_ref<Json::object_t&>();
  if (!info.metadata) {
    for (auto& [name, value] : fields) value = nullptr;
  }
  fields["step"] = info.step;
  for (const std::string& name : info.unknown) fields[name] = nullptr;
  Json result = Json::object();
  auto& all = result.get_ref<Json::object_t&>();
  all.reserve(fields.size() + 15);
  all.emplace_back("id", info.id);
  all.emplace_back("path", info.path.native());
  for (auto& [name, value] : fields) all.emplace_back(name, std::move(value));
  all.emplace_back("parent", info.parent.empty() ? Json() : Json(info.parent));
  all.emplace_back("bytes", info.bytes);
  all.emplace_back("shared_bytes", info.shared_bytes);
  all.emplace_back("tensor_bytes", info.tensor_bytes);
  all.emplace_back("live", info.live);
  all.emplace_back("pinned", info.pinned);
  all.emplace_back("copied_in", info.copied_in);
  all.emplace_back("mirrored", info.mirrored);
  all.emplace_back("best", info.best);
  all.emplace_back("format", info.format);
  all.emplace_back("series", info.series.empty() ? Json() : Json(info.series));
  all.emplace_back("status", name_of(info.status));
  all.emplace_back("problem", info.problem.empty() ? Json() : Json(info.problem));
  return result;
}

Json to_json(const std::vector<CheckpointInfo>& infos) {
  Json array = Json::array();
  for (const CheckpointInfo& info : infos) array.push_back(to_json(info));
  return array;
}

}  // namespace ckpt::cli
