#include "health/host_probe.hpp"
#include "support/process.hpp"
#include "support/stand_in_gpus.hpp"
#include "support/toy_trainer.hpp"

namespace {

Outcome health(const std::string& flags) {
  return run_shell("LD_LIBRARY_PATH=" STAND_IN_NVML_DIR " ckpt health " + flags);
}

}  // namespace

TEST_CASE("the report has a row per GPU, summed memory and mean load") {
  StandInGpus gpus(2);
  gpus.set(1, "processes", std::vector(100, std::array{7ULL, ~0ULL}));
  const HealthReport report = read_health();
  REQUIRE(report.gpus.size() == 2);
  const GpuReading& gpu = report.gpus[0];
  CHECK(std::tuple(gpu.name, gpu.load, gpu.temperature, gpu.thermal_slowdown, gpu.ecc_errors) ==
        std::tuple("Stand-in 0", 0.2, 50.0, false, 0U));
  CHECK(gpu.processes.value_or(std::vector<GpuProcess>{}).at(0).memory_used == 1U << 29);
  CHECK_FALSE(report.gpus[1].processes.value_or(std::vector<GpuProcess>{}).at(99).memory_used);
  CHECK_THAT(report.summary(),
             ContainsSubstring("2 GPUs: memory 3.0 GiB of 32.0 GiB, load 40%, up to 51 C | RAM "));
  CHECK(report.host.memory_available < report.host.memory_total);
  CHECK(report.host.disk_free > 0U);
}

TEST_CASE("CUDA_VISIBLE_DEVICES is honoured as indices and as UUIDs") {
  const StandInGpus gpus(3);
  const auto [variable, expected] = GENERATE(
      table<const char*, std::vector<int>>({{"1", {1}},
                                            {"1,0", {1, 0}},
                                            {" 2, 0", {2, 0}},
                                            {"GPU-cccccccc-1111-2222-3333-444444444444,GPU-aaa", {2, 0}},
                                            {"0,7,1", {0}},
                                            {"", {}},
                                            {"-1", {}},
                                            {"GPU-", {}}}));
  setenv("CUDA_VISIBLE_DEVICES", variable, 1);
  std::vector<int> seen;
  for (const GpuReading& gpu : read_health().gpus) seen.push_back(gpu.index);
  CHECK(seen == expected);
}

TEST_CASE("a query that fails is unknown, never healthy, and the rest go on") {
  StandInGpus gpus(2);
  for (const char* field : {"memory", "temperature", "ecc", "processes"}) gpus.set(0, field, nullptr);
  const auto json = health("--json").json();
  for (const char* field : {"memory_used", "temperature", "ecc_errors", "processes"})
    CHECK(json["gpus"][0][field].is_null());
  CHECK(json["gpu_memory_used"].is_null());
  CHECK(json["gpus"][1]["temperature"] == 51);
  CHECK(json["gpu_mean_load"] == 0.4);
  const Outcome outcome = health("--check --max-memory 100");
  CHECK_THAT(outcome.out, ContainsSubstring("memory unknown") && ContainsSubstring("temperature unknown"));
  CHECK_THAT(outcome.err, ContainsSubstring("the temperature of GPU 0 is unknown"));
}

TEST_CASE("ckpt health --check exits 5 past a limit") {
  StandInGpus gpus(1);
  CHECK(health("--check --max-memory 99%").status == 0);
  CHECK(health("--check --min-disk 1000P").status == 5);
  using J = nlohmann::json;
  const auto [field, value] = GENERATE(std::pair("memory", J{91, 100}), std::pair("temperature", J(86)),
                                       std::pair("slowed", J(true)), std::pair("ecc", J(1)));
  gpus.set(0, field, value);
  CHECK(health("").status == 0);
  const Outcome outcome = health("--check --watch --json");
  CHECK(outcome.status == 5);
  CHECK_THAT(outcome.err, ContainsSubstring("GPU 0"));
  CHECK(std::ranges::count(outcome.out, '\n') == 1);
}

TEST_CASE("with no GPU, ckpt health says so and reports the host") {
  setenv("STAND_IN_GPUS", "", 1);
  const Outcome outcome = health("");
  CHECK(outcome.status == 0);
  CHECK_THAT(outcome.out,
             ContainsSubstring("no GPU: NVML says: Driver Not Loaded") && ContainsSubstring("RAM "));
}

TEST_CASE("the cgroup with the least room counts, without its page cache") {
  const TempDir root;
  const bool is_v2 = GENERATE(true, false);
  const bool in_container = GENERATE(true, false);
  const std::string mount_root = in_container ? "/slurm" : "/";
  write_text(root / "proc/self/cgroup",
             is_v2 ? "0::/slurm/job/task\n" : "5:cpu:/\n4:cpuset,memory:/slurm/job/task\n0::/\n");
  write_text(root / "proc/self/mountinfo",
             "1 0 8:1 / / rw - ext4 /dev/a rw\n" +
                 (is_v2 ? "2 1 0:2 " + mount_root + " /cg rw shared:4 - cgroup2 none rw\n"
                        : "2 1 0:2 / /unified rw - cgroup2 none rw\n3 1 0:3 " + mount_root +
                              " /cg rw - cgroup none rw,cpuset,memory\n"));
  const auto set = [&](const fs::path& folder, const std::string& limit, int usage, int cache) {
    const fs::path path = root / (in_container ? "cg" : "cg/slurm") / folder;
    write_text(path / (is_v2 ? "memory.max" : "memory.limit_in_bytes"), limit + "\n");
    write_text(path / (is_v2 ? "memory.current" : "memory.usage_in_bytes"), std::to_string(usage) + "\n");
    const std::string prefix = is_v2 ? "" : "total_";
    write_text(path / "memory.stat", "shmem 7\n" + prefix + "inactive_file " + std::to_string(cache - 10) +
                                         "\n" + prefix + "active_file 10\n");
  };
  set("job/task", "1000", 900, 600);
  set("job", "2000", 1990, 490);
  set("", is_v2 ? "max" : "9223372036854771712", 99999, 10);
  const HostReading reading = HostProbe(root.path).read();
  CHECK(reading.cgroup_limit == 2000U);
  CHECK(reading.cgroup_used == 1500U);
  CHECK_FALSE(reading.memory_total);
}
