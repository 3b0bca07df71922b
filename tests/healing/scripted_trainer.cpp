// A trainer for the tests of `ckpt run` and `ckpt save`, which misbehaves as its flags say. It starts in a
// moment, unlike one that loads PyTorch.
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <csignal>
#include <fstream>
#include <random>
#include <thread>

#include "ckpt/ckpt.hpp"

namespace {

struct Script {
  std::string directory;
  ckpt::Options options{.every = 10, .health = {.enabled = false}};
  std::int64_t steps = 1'000'000;
  std::int64_t step_ms = 5;
  std::size_t kib = 1;
  std::int64_t hang_at = -1;
  std::int64_t crash_from = -1;
  std::int64_t crash_at = -1;
  std::int64_t bad_from_batch = -1;
  double bad_loss = std::nan("");
  bool ignores_stop = false;
};

int train(const Script& script) {
  std::mt19937 random(getpid());
  std::vector<float> weights(256 * script.kib);
  std::int64_t is_broken = 0;
  ckpt::Manager manager(script.directory, script.options);
  const ckpt::TensorView view{.data = weights.data(), .shape = {std::ssize(weights)}};
  manager.track("model", ckpt::state_of(ckpt::Map{{"weights", view}}));
  manager.track("is_broken", ckpt::state_of(is_broken));
  ckpt::Progress at = manager.resume();
  const char* attempt = std::getenv("CKPT_ATTEMPT");
  std::ofstream(script.directory + ".starts", std::ios::app) << at.step << ' ' << getpid() << '\n';
  if (at.step >= script.crash_from && script.crash_from >= 0) return 9;
  while (at.step < script.steps) {
    while (at.step == script.hang_at && (!attempt || std::string(attempt) == "1")) pause();
    if (at.step == script.crash_at) return 9;
    std::this_thread::sleep_for(std::chrono::milliseconds(script.step_ms));
    for (float& it : weights) it = static_cast<float>(random());
    is_broken |= static_cast<std::int64_t>(at.batch_index == script.bad_from_batch);
    at.advance();
    const ckpt::Advice advice = manager.after_step(at, {.loss = is_broken ? script.bad_loss : 1.0});
    if (advice.stop && !script.ignores_stop) return ckpt::exit_preempted;
    at = advice.at.value_or(at);
  }
  manager.close();
  return 0;
}

}  // namespace

int main(int argc, char** argv) try {
  Script script;
  CLI::App app;
  app.add_option("directory", script.directory)->required();
  app.add_option("--every", script.options.every);
  app.add_option("--keep-last", script.options.retention.keep_last);
  app.add_option("--mirror", script.options.mirror);
  app.add_flag("--rewind", script.options.rewind);
  app.add_flag("--overlap", script.options.overlap);
  app.add_option("--steps", script.steps);
  app.add_option("--step-ms", script.step_ms);
  app.add_option("--kib", script.kib);
  app.add_option("--hang-at", script.hang_at, "Only in the first start");
  app.add_option("--crash-from", script.crash_from, "Crash after a resume from this step or a later one");
  app.add_option("--crash-at", script.crash_at);
  app.add_option("--bad-from-batch", script.bad_from_batch);
  app.add_option("--bad-loss", script.bad_loss, "The loss from that batch on; NaN by default");
  app.add_flag("--ignores-stop", script.ignores_stop);
  app.parse(argc, argv);
  return train(script);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
