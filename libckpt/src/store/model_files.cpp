#include "store/model_files.hpp"

#include "formats/fail.hpp"
#include "formats/native/wire.hpp"
#include "formats/tree/tagged.hpp"

namespace ckpt::internal {
namespace {

// The names come from a checkpoint, and must not lead an export out of its folder.
std::string checked_file_name(std::string name) {
  if (!is_plain_name(name)) fail(ErrorCode::damaged, "a model's file has the name '{}'", name);
  return name;
}

ModelFiles model_files_from(const Map& fields) {
  // The Python package packs long lists and maps.
  const auto field = [&](const char* name) {
    return fields.find(name) ? unpacked(fields.at(name)) : Value();
  };
  if (const Value problem = field("problem"); !problem.is_none())
    return {.problem = problem.as<std::string>()};
  ModelFiles model{checked_file_name(fields.at("weights").as<std::string>())};
  const Value texts = field("files"), renamed = field("renamed"), tied = field("tied");
  for (const auto& [name, text] : texts.as<Map>())
    model.texts[checked_file_name(to_string(name))] = text.as<std::string>();
  if (!renamed.is_none()) {
    model.renamed.emplace();
    for (const auto& [name, source] : renamed.as<Map>())
      model.renamed->emplace_back(to_string(name), source.as<std::string>());
  }
  for (const Value& name : tied.is_none() ? List() : tied.as<List>())
    model.tied.push_back(name.as<std::string>());
  return model;
}

}  // namespace

Value model_files_entry(const std::string& path, const ModelFiles& model) {
  Map texts;
  for (const auto& [name, text] : model.texts) texts.set(name, text);
  return Tagged(model_files_name, Map{{path, Map{{"weights", model.weights}, {"files", std::move(texts)}}}});
}

std::map<std::string, ModelFiles> model_files_in(const Map& state) {
  const Value* entry = state.find(model_files_name);
  const Value* content = entry ? content_if(*entry, model_files_name) : nullptr;
  std::map<std::string, ModelFiles> models;
  if (!content) return models;
  for (const auto& [path, fields] : content->as<Map>())
    models[to_string(path)] = model_files_from(fields.as<Map>());
  return models;
}

}  // namespace ckpt::internal
