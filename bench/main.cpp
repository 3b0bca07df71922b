#include <CLI/CLI.hpp>
#include <ckpt/torch.hpp>
#include <thread>

#include "corpus.hpp"
#include "measure.hpp"
#include "model.hpp"

namespace fs = std::filesystem;

namespace {

struct Settings {
  std::string directory = ".";
  std::string device = "cpu";
  std::string data = DEFAULT_DATA;
  int rounds = 5;
  int steps = 20;
  std::int64_t layers = 12;
};

// The example's transformer at the size of GPT-2, with AdamW moments from real steps on real text.
struct Trained {
  explicit Trained(const Settings& settings)
      : device(settings.device),
        model({.context = 64, .width = 768, .heads = 12, .layers = settings.layers}) {
    model.to(device);
    std::string text = read_corpus(settings.data);
    const auto rows = torch::from_blob(text.data(), {std::ssize(text)}, torch::kUInt8).unfold(0, 65, 64);
    for (int step = 1; step <= settings.steps; ++step) {
      optimizer.zero_grad();
      const auto loss =
          model.loss(rows.index_select(0, torch::randint(rows.size(0), {2})).to(device, torch::kLong));
      loss.backward();
      optimizer.step();
      if (step == 1 || step == settings.steps)
        std::printf("training: step %d, loss %.3f\n", step, loss.item<double>());
    }
    optimizer.zero_grad();
    for (const torch::Tensor& parameter : model.parameters()) {
      const auto& state =
          static_cast<torch::optim::AdamWParamState&>(*optimizer.state().at(parameter.unsafeGetTensorImpl()));
      tensors.insert(tensors.end(), {parameter.detach(), state.exp_avg(), state.exp_avg_sq()});
    }
  }

  void track_with(ckpt::Manager& manager) {
    manager.track("model", ckpt::state_of(model));
    manager.track("optimizer", ckpt::state_of(optimizer, model));
  }

  void synchronize() const {
    if (device.is_cuda()) torch::cuda::synchronize();
  }

  torch::Device device;
  Transformer model;
  torch::optim::AdamW optimizer{model.parameters(), 3e-4};
  std::vector<torch::Tensor> tensors;
};

void save_with_torch(Trained& state, const fs::path& folder) {
  fs::create_directory(folder);
  torch::save(std::shared_ptr<Transformer>(&state.model, [](Transformer*) {}), folder / "model.pt");
  torch::save(state.optimizer, folder / "optimizer.pt");
  for (const fs::path& path : {folder / "model.pt", folder / "optimizer.pt", folder}) sync_path(path);
}

// Into objects of its own, since torch::load replaces tensors where resume fills them.
double time_torch_load(const Settings& settings, const fs::path& folder) {
  auto model = std::make_shared<Transformer>(
      ModelShape{.context = 64, .width = 768, .heads = 12, .layers = settings.layers});
  model->to(torch::Device(settings.device));
  torch::optim::AdamW optimizer(model->parameters());
  return seconds_for([&] {
    torch::load(model, folder / "model.pt");
    torch::load(optimizer, folder / "optimizer.pt");
  });
}

// The mean cost of after_step with nothing due, when steps take `step_time`.
double idle_microseconds(Trained& state, const fs::path& folder, int steps,
                         std::chrono::microseconds step_time) {
  ckpt::Manager manager(folder, {.every = 1'000'000'000});
  state.track_with(manager);
  ckpt::Progress at = manager.resume();
  double total = 0;
  for (int step = 0; step <= steps; ++step) {
    for (const auto end = std::chrono::steady_clock::now() + step_time;
         std::chrono::steady_clock::now() < end;) {
    }
    at.advance();
    const double seconds = seconds_for([&] { manager.after_step(at, {.loss = 1.0}); });
    if (step > 0) total += seconds;  // the first call finds the devices
  }
  return 1e6 * total / steps;
}

void run(const Settings& settings, const fs::path& work) {
  torch::manual_seed(0);
  Trained state(settings);
  double raw_bytes = 0;
  std::vector<torch::Tensor> copies;
  for (const torch::Tensor& tensor : state.tensors) {
    raw_bytes += static_cast<double>(tensor.nbytes());
    copies.push_back(
        torch::empty(tensor.sizes(), torch::dtype(tensor.dtype()).pinned_memory(state.device.is_cuda())));
  }
  ckpt::Manager manager(work / "ours");
  state.track_with(manager);
  ckpt::Progress at = manager.resume();

  Series copy, blocked, durable, torch_save, cold, warm, torch_cold, torch_warm;
  double our_bytes = 0;
  double torch_bytes = 0;
  double first_blocked = 0;
  for (int round = 0; round <= settings.rounds; ++round) {
    if (round == 1) {  // round 0 has warmed every buffer
      first_blocked = blocked.median();
      for (Series* series : {&copy, &blocked, &durable, &torch_save, &cold, &warm, &torch_cold, &torch_warm})
        series->clear();
    }
    copy.add(seconds_for([&] {
      for (std::size_t i = 0; i < copies.size(); ++i)
        copies[i].copy_(state.tensors[i], /*non_blocking=*/true);
      state.synchronize();
    }));
    std::this_thread::sleep_for(std::chrono::milliseconds(300));  // until LibTorch's threads stop spinning
    at.advance();
    durable.add(seconds_for([&] {
      blocked.add(seconds_for([&] { manager.save(at); }));
      manager.wait();
    }));
    torch_save.add(seconds_for([&] { save_with_torch(state, work / "torch"); }));

    evict_from_cache(work);
    for (const torch::Tensor& tensor : state.tensors) tensor.zero_();
    state.synchronize();
    for (Series* series : {&cold, &warm}) series->add(seconds_for([&] { manager.resume(); }));
    for (std::size_t i = 0; i < copies.size(); ++i)
      TORCH_CHECK(copies[i].equal(state.tensors[i].cpu()), "the restore is wrong");
    for (Series* series : {&torch_cold, &torch_warm}) series->add(time_torch_load(settings, work / "torch"));

    ckpt::Store store(work / "ours");
    our_bytes = static_cast<double>(store.find("latest").bytes);
    torch_bytes = bytes_under(work / "torch");
    store.prune({.overrides = {.keep_last = 1}});
    fs::remove_all(work / "torch");
    sync();
  }

  std::printf("\n%.2f GB in %zu tensors on %s, %u cores; medians of %d interleaved rounds\n", raw_bytes / 1e9,
              state.tensors.size(), settings.device.c_str(), std::thread::hardware_concurrency(),
              settings.rounds);
  copy.print("plain copy into warm buffers");
  blocked.print("libckpt: training blocked");
  std::printf("  %-34s %7.3f s\n", "libckpt: blocked by the first save", first_blocked);
  torch_save.print("torch::save + fsync");
  durable.print("libckpt: time to durable");
  torch_cold.print("torch::load, cold cache");
  cold.print("libckpt: restore, cold cache");
  torch_warm.print("torch::load, warm cache");
  warm.print("libckpt: restore, warm cache");
  std::printf("\nblocked:    %.2fx a plain copy\n", blocked.median() / copy.median());
  std::printf("to durable: %.2fx faster than torch::save + fsync\n", torch_save.median() / durable.median());
  std::printf("restore:    %.2fx faster than torch::load cold, %.2fx warm\n",
              torch_cold.median() / cold.median(), torch_warm.median() / warm.median());
  std::printf("size:       %.3f of raw (torch::save: %.3f)\n", our_bytes / raw_bytes,
              torch_bytes / raw_bytes);
  std::printf(
      "after_step with nothing due: %.2f us back to back, %.1f us with 1 ms steps, %.1f us with 10 ms "
      "steps\n",
      idle_microseconds(state, work / "idle", 1'000'000, {}),
      idle_microseconds(state, work / "idle", 2000, std::chrono::milliseconds(1)),
      idle_microseconds(state, work / "idle", 200, std::chrono::milliseconds(10)));
}

}  // namespace

int main(int argc, char** argv) try {
  Settings settings;
  CLI::App app("Measures libckpt beside a plain copy and torch::save.", "ckpt-bench");
  app.option_defaults()->take_last()->always_capture_default();
  app.add_option("--dir", settings.directory, "On the disk to measure; needs 3 GB")
      ->check(CLI::ExistingDirectory);
  app.add_option("--device", settings.device, "Where the state lives");
  app.add_option("--data", settings.data, "Text to train on");
  app.add_option("--rounds", settings.rounds, "Timed rounds")->check(CLI::Range(1, 1000));
  app.add_option("--steps", settings.steps, "Training steps before them")->check(CLI::Range(1, 1'000'000));
  app.add_option("--layers", settings.layers, "Each is 85 MB of state")->check(CLI::Range(1, 1000));
  CLI11_PARSE(app, argc, argv);

  const fs::path work = fs::path(settings.directory) / ("ckpt-bench-" + std::to_string(getpid()));
  const std::shared_ptr<void> clean_up(nullptr, [&](void*) { fs::remove_all(work); });
  run(settings, work);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "ckpt-bench: %s\n", error.what());
  return 1;
}
