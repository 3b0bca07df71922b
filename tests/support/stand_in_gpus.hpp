#pragma once

#include <nlohmann/json.hpp>

#include "support/basics.hpp"

// What the stand-in for NVML answers, in this process and its children.
class StandInGpus {
 public:
  explicit StandInGpus(int count) {
    for (int index = 0; index < count; ++index) {
      gpus.push_back(
          {{"name", "Stand-in " + std::to_string(index)},
           {"uuid", "GPU-" + std::string(8, static_cast<char>('a' + index)) + "-1111-2222-3333-444444444444"},
           {"memory", {(index + 1LL) << 30, 16LL << 30}},
           {"load", 20 + 40 * index},
           {"temperature", 50 + index},
           {"slowed", false},
           {"ecc", 0},
           {"processes", {{100 + index, 1 << 29}}}});
    }
    publish();
    setenv("STAND_IN_GPUS", (temp_ / "gpus.json").c_str(), 1);
    unsetenv("CUDA_VISIBLE_DEVICES");
  }

  void set(std::size_t index, const char* field, const nlohmann::json& value) {
    gpus[index][field] = value;
    if (value.is_null()) gpus[index].erase(field);
    publish();
  }

  nlohmann::json gpus = nlohmann::json::array();

 private:
  void publish() {
    write_text(temp_ / "new", gpus.dump());
    fs::rename(temp_ / "new", temp_ / "gpus.json");
  }

  TempDir temp_;
};
