#include <ckpt/torch.hpp>
#include <cstdio>
#include <cstdlib>

#include "corpus.hpp"
#include "gradients.hpp"
#include "model.hpp"
#include "settings.hpp"

namespace {

// Cuts the text into rows of context + 1 bytes. Each byte of a row but the last is an input, and each but the
// first is a target.
torch::Tensor load_rows(const std::string& path, std::int64_t context) {
  std::string text = read_corpus(path);
  if (std::ssize(text) <= context)
    throw std::runtime_error(
        c10::str(path, " has ", text.size(), " bytes of text; training needs ", context + 1));
  return torch::from_blob(text.data(), {std::ssize(text)}, torch::kUInt8)
      .clone()
      .unfold(0, context + 1, context);
}

// Returns the numbers of this rank's next rows, or nothing once too few are left for a batch on each rank.
std::optional<std::vector<std::size_t>> next_in_order(std::int64_t rows, const ckpt::Progress& at,
                                                      std::int64_t batch_size) {
  if (at.epoch_samples > 0 && at.epoch_samples + batch_size * at.world_size > rows) return std::nullopt;
  std::vector<std::size_t> indices;
  indices.reserve(static_cast<std::size_t>(batch_size));
  for (std::int64_t row = 0; row < batch_size; ++row)
    indices.push_back(static_cast<std::size_t>((at.epoch_samples + at.rank * batch_size + row) % rows));
  return indices;
}

torch::Device prepare_device(const std::string& name) {
  // A GPU gives bit-identical results only with these two settings.
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", 0);
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  torch::manual_seed(0);
  torch::Device device(name);
  const char* local_rank = std::getenv("LOCAL_RANK");
  if (!local_rank) local_rank = std::getenv("SLURM_LOCALID");
  if (local_rank && !device.is_cpu() && !device.has_index())
    device.set_index(static_cast<torch::DeviceIndex>(std::stoi(local_rank)));
  return device;
}

ckpt::Options options_for(const Settings& settings, std::int64_t rows) {
  return {.every = settings.every,
          .retention = settings.retention,
          .micro_batch_size = settings.micro_batch_size,
          .config = ckpt::Map{{"rows", rows}, {"batch_size", settings.batch_size}},
          .overlap = settings.overlap,
          .readings_every = 10,
          .mirror = settings.mirror,
          .rewind = settings.rewind};
}

int train(const Settings& settings) {
  const torch::Device device = prepare_device(settings.device);
  const ModelShape shape;
  const torch::Tensor rows = load_rows(settings.data, shape.context);
  Transformer model(shape);
  model.to(device);
  torch::optim::AdamW optimizer(model.parameters(), 3e-3);
  torch::optim::StepLR scheduler(optimizer, /*step_size=*/50, /*gamma=*/0.95);
  std::vector<torch::Tensor> leaked;

  ckpt::Manager manager(settings.directory, options_for(settings, rows.size(0)));
  manager.track("model", ckpt::state_of(model));
  manager.track("optimizer", ckpt::state_of(optimizer, model));
  manager.track("scheduler", ckpt::state_of(scheduler));
  ckpt::Progress at = manager.resume();
  if (at.step > 0 && at.rank == 0)
    std::fprintf(stderr, "resumed after %lld steps\n", static_cast<long long>(at.step));
  // All ranks start from the same weights, but each needs its own dropout masks.
  if (at.step == 0 && at.rank > 0) torch::manual_seed(at.rank);

  GradientExchange exchange(at.rank, at.world_size);
  const auto update = [&] {
    exchange.average(model.parameters());
    const double grad_norm = torch::nn::utils::clip_grad_norm_(model.parameters(), 1.0);
    manager.before_update();
    optimizer.step();
    scheduler.step();
    return grad_norm;
  };
  const auto try_size = [&](std::int64_t size) {
    optimizer.zero_grad();
    model.loss(rows.index_select(0, torch::randint(rows.size(0), {size})).to(device, torch::kLong))
        .backward();
    update();
  };
  if (settings.tune) manager.tune_batch_size(try_size, {.max_size = settings.batch_size});

  ckpt::ShuffleSampler sampler(rows.size(0), at);
  while (at.step < settings.steps) {
    const auto indices = settings.in_order ? next_in_order(rows.size(0), at, settings.batch_size)
                                           : sampler.next(settings.batch_size);
    if (!indices) {
      at.next_epoch();
      sampler.reset();
      continue;
    }
    const auto batch =
        rows.index_select(0, torch::tensor(std::vector<std::int64_t>(indices->begin(), indices->end())));

    optimizer.zero_grad();
    const double loss = manager.run_micro_batches(at, batch.size(0), [&](const ckpt::MicroBatch& part) {
      const auto part_loss = model.loss(batch.narrow(0, part.begin, part.size).to(device, torch::kLong));
      (part_loss * part.weight).backward();
      return part_loss.item<double>();
    });
    auto& options = optimizer.param_groups()[0].options();
    if (at.step + 1 == settings.diverge_at) options.set_lr(300 * options.get_lr());
    const ckpt::StepInfo info{.loss = loss, .learning_rate = options.get_lr(), .grad_norm = update()};

    at.advance(batch.size(0));
    if (at.rank == 0) std::printf("step %lld loss %.17g\n", static_cast<long long>(at.step), loss);
    std::fflush(stdout);
    const ckpt::Advice advice = manager.after_step(at, info);
    if (advice.stop) return ckpt::exit_preempted;
    if (advice.at) {  // The run has been rewound, or has come to data that it leaves out.
      at = *advice.at;
      sampler.reset();
    }

    if (const auto bytes = static_cast<std::int64_t>(settings.leak_mib * (1 << 20)); bytes > 0) {
      leaked.push_back(torch::ones({bytes}, torch::dtype(torch::kUInt8).device(device)));
    }
  }
  manager.close();
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return train(parse_settings(argc, argv));
  } catch (const ckpt::Error& error) {
    std::fprintf(stderr, "ckpt-train-lm: %s\n", error.what());
    return error.code() == ckpt::ErrorCode::busy ? 4 : error.code() == ckpt::ErrorCode::damaged ? 3 : 1;
  } catch (const c10::Error& error) {
    std::fprintf(stderr, "ckpt-train-lm: %s\n", error.what_without_backtrace());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ckpt-train-lm: %s\n", error.what());
  }
  return 1;
}
