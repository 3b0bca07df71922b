#pragma once

#include "formats/foreign/foreign_file.hpp"

// A reader for the model and state files of llm.c's GPT-2 trainer.
namespace ckpt::internal {

bool is_llmc(std::string_view head);

// For a model file, the root has `model` and the config holds the model's sizes. For a state file, the root
// has `step`, `ranks`, `rank`, `optimizer`, `generators` and `loader`.
ForeignFile parse_llmc(const Source& source);

}  // namespace ckpt::internal
