#include "adapter/support.hpp"

namespace {

// More than any machine has, so LibTorch's own CPU allocator fails.
void run_out_of_memory() { torch::empty({std::int64_t{1} << 55}); }

}  // namespace

TEST_CASE("after running out of memory, a step is as if it had used small slices from the start") {
  const auto train = [](std::int64_t micro_batch_size, std::int64_t fits) {
    const TempDir temp;
    torch::manual_seed(1);
    auto net = small_net();
    torch::optim::AdamW optimizer(net->parameters());
    std::mt19937 own_random(1);
    ckpt::Manager manager(
        temp.path, {.micro_batch_size = micro_batch_size, .log = [](ckpt::LogLevel, std::string_view) {}});
    manager.track("model", ckpt::state_of(net));
    manager.track("own_random", ckpt::state_of(own_random));
    std::vector<double> losses;
    for (ckpt::Progress at; at.step < 3; manager.after_step(at)) {
      const torch::Tensor batch = torch::randn({14, 4});
      optimizer.zero_grad();
      losses.push_back(manager.run_micro_batches(at, 14, [&](const ckpt::MicroBatch& part) {
        const torch::Tensor loss =
            (net->forward(batch.narrow(0, part.begin, part.size)) + static_cast<int>(own_random() % 3))
                .square()
                .mean();
        (loss * part.weight).backward();
        if (part.size > fits) run_out_of_memory();
        return loss.item<double>();
      }));
      optimizer.step();
      at.advance(14);
    }
    CHECK(manager.micro_batch_size() == 4);
    return std::pair(net, losses);
  };
  const auto [planned, planned_losses] = train(4, 100);
  const auto [recovered, recovered_losses] = train(0, 5);
  CHECK(same_state(*planned, *recovered));
  CHECK(planned_losses == recovered_losses);
}

TEST_CASE("out of memory at size 1 saves the last finished step and throws") {
  const TempDir temp;
  auto net = small_net();
  ckpt::Manager manager(temp.path, {.log = [](ckpt::LogLevel, std::string_view) {}});
  manager.track("model", ckpt::state_of(net));
  const ckpt::Progress at{.step = 7};
  manager.after_step(at, {.loss = 0.5});
  const torch::Tensor mean = net->buffers()[0].clone();
  Steps sizes;
  const auto pass = [&](const ckpt::MicroBatch& part) {
    sizes.push_back(part.size);
    net->forward(torch::randn({4, 4}));
    run_out_of_memory();
    return 0.0;
  };
  CHECK_THAT(error_from(ckpt::ErrorCode::out_of_memory, [&] { manager.run_micro_batches(at, 8, pass); }),
             ContainsSubstring("step 7 is saved"));
  CHECK(sizes == Steps{8, 4, 2, 1});
  CHECK(emergency_steps(temp.path) == Steps{7});
  net->buffers()[0].fill_(9);
  manager.resume();
  CHECK(same_bits(net->buffers()[0], mean));
  CHECK_THROWS_AS(
      manager.run_micro_batches(
          at, 8, [&](const ckpt::MicroBatch&) { return net->forward(torch::randn({3})).item<double>(); }),
      c10::Error);
}
