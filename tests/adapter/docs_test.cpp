#include <torch/data.h>

#include "adapter/support.hpp"

namespace {

// The names that the manual's snippets use without saying what they are.
struct Reader {
  struct Rows : torch::data::datasets::Dataset<Rows, torch::Tensor> {
    torch::Tensor get(std::size_t /*index*/) override { return torch::ones(4); }
    std::optional<std::size_t> size() const override { return 8; }
  };

  torch::nn::Linear model{4, 1};
  torch::optim::AdamW optimizer{model->parameters()};
  std::int64_t steps = 45, epochs = 2;
  std::size_t size = 8, batch_size = 4;
  Rows dataset;
  torch::Tensor batch = torch::ones({4, 4});
  ckpt::Progress at;
  ckpt::Manager manager{"runs/given"};
  std::function<void(std::int64_t)> step = [layer = model](std::int64_t size) mutable {
    layer(torch::ones({size, 4})).sum().backward();
  };

  torch::Tensor loss_of(const torch::Tensor& rows) { return model(rows).square().mean(); }
  static double validate() { return 1; }
  static double evaluate(const ckpt::Value& /*weights*/) { return 1; }

  double train_step(const auto& /*batch*/) {
    loss_of(batch).backward();
    optimizer.step();
    return 1;
  }
};

// Each in a new directory, where runs/trained is a finished run.
template <typename Snippet>
void run_snippet(const char* page) {
  INFO(page);
  const TempDir temp;
  const std::shared_ptr<void> back(nullptr,
                                   [before = fs::current_path()](void*) { fs::current_path(before); });
  fs::current_path(temp.path);
  Snippet reader;
  ckpt::Manager trained("runs/trained");
  for (ckpt::Manager* it : {&trained, &reader.manager}) it->track("model", ckpt::state_of(reader.model));
  trained.close({.step = 1});
  CHECK(reader() == 0);
  for (const auto& run : fs::directory_iterator("runs")) {
    for (const auto& info : ckpt::Store(run).verify()) CHECK(info.status != ckpt::Status::damaged);
  }
}

}  // namespace

TEST_CASE("every C++ snippet of the manual runs") {
  int count = 0;
#define SNIPPET(page, ...)                       \
  {                                              \
    struct Snippet : Reader {                    \
      int operator()() { __VA_ARGS__ return 0; } \
    };                                           \
    run_snippet<Snippet>(page);                  \
    ++count;                                     \
  }
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-variable"
#include "snippets.inc"
#pragma GCC diagnostic pop
#undef SNIPPET
  CHECK(count >= 5);
}
