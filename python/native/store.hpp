#pragma once

#include <map>
#include <string>

#include "bridge.hpp"
#include "ckpt/store.hpp"

// Store, Checkpoint and the event reader for Python.
namespace ckpt::python {

// Python passes retention settings by name, with each value as text.
using SettingTexts = std::map<std::string, std::string>;
Retention to_retention(const SettingTexts& texts);

nb::object to_python(const CheckpointInfo& info);

void bind_store(nb::module_& module);

}  // namespace ckpt::python
