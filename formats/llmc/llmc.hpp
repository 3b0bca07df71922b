#pragma once

#include "formats/foreign/foreign_file.hpp"

// The model and state files of llm.c's GPT-2 trainer.
namespace ckpt::internal {

bool is_llmc(std::string_view head);

// A model file's root has `model`, and its config is the model's sizes. A state file's has `step`, `ranks`,
// `rank`, `optimizer`, `generators` and `loader`.
ForeignFile parse_llmc(const Source& source);

}  // namespace ckpt::internal
