#include <torch/data.h>

#include "adapter/support.hpp"

namespace {

// Defines the names that the manual's snippets use without declaring them.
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

// Changes the working directory for as long as it lives.
class WorkingDirectory {
 public:
  explicit WorkingDirectory(const fs::path& path) { fs::current_path(path); }
  WorkingDirectory(const WorkingDirectory&) = delete;
  WorkingDirectory& operator=(const WorkingDirectory&) = delete;
  ~WorkingDirectory() {
    std::error_code ignored;
    fs::current_path(before_, ignored);
  }

 private:
  fs::path before_ = fs::current_path();
};

// Runs the snippet in a new directory, where runs/trained is a finished run. Every run there must then have
// checkpoints, all of them whole.
template <typename Snippet>
void run_snippet(const char* page) {
  INFO(page);
  const TempDir temp;
  const WorkingDirectory inside(temp.path);
  Snippet reader;
  ckpt::Manager trained("runs/trained");
  for (ckpt::Manager* it : {&trained, &reader.manager}) it->track("model", ckpt::state_of(reader.model));
  trained.close({.step = 1});
  CHECK(reader() == 0);
  reader.manager.close({.step = 1});
  for (const auto& run : fs::directory_iterator("runs")) {
    INFO(run.path());
    const auto infos = ckpt::Store(run).verify();
    CHECK_FALSE(infos.empty());
    for (const auto& info : infos) CHECK(info.status == ckpt::Status::ok);
  }
}

// Counts the blocks afresh, since the build passes over one that it can't extract.
int cpp_blocks_in_the_manual() {
  const fs::path root = TEST_SOURCE_DIR "/..";
  std::string text = read_text(root / "README.md");
  for (const auto& page : fs::directory_iterator(root / "docs")) {
    if (page.path().extension() == ".md") text += read_text(page);
  }
  int count = 0;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) count += line == "```cpp" ? 1 : 0;
  return count;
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
  CHECK(count == cpp_blocks_in_the_manual());
}
