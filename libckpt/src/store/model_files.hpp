#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/value.hpp"

// A state may have one entry that says, for each pretrained model in it, what from_pretrained() needs besides
// the tensors. No resume reads it.
namespace ckpt::internal {

// This is the entry's name and its tag. A trainer can't track a name with a dot, so this one can't collide
// with a part.
inline constexpr const char* model_files_name = "ckpt.pretrained";

inline constexpr const char* adapter_weights = "adapter_model";

struct ModelFiles {
  std::string weights = "model";               // The name of the file of weights, without its extension.
  std::map<std::string, std::string> texts{};  // Such as config.json, by name.
  // For an adapter, these are the only tensors to write: the name in the file of each one in the state.
  std::optional<std::vector<std::pair<std::string, std::string>>> renamed{};
  std::vector<std::string> tied{};  // from_pretrained() makes these from other tensors.
  std::string problem{};            // Why the model can't be exported, or empty.
};

// Returns the entry for one model that has no renamed or tied tensors.
Value model_files_entry(const std::string& path, const ModelFiles& model);

// Returns the models by their dotted paths in the state.
std::map<std::string, ModelFiles> model_files_in(const Map& state);

}  // namespace ckpt::internal
