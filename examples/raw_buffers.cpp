// A trainer with no framework, in the manner of llm.c: flat buffers, and a kernel for each part of a step.
// It learns which byte follows which. Built with `nvcc -x cu`, its buffers are on the GPU.
//
//   ckpt-train-raw DIR STEPS
#include <ckpt/ckpt.hpp>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>

namespace {

constexpr int vocabulary = 256;
constexpr int batch_size = 32;

#ifdef __CUDACC__
#define KERNEL __host__ __device__

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

void* allocate(std::size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  check(cudaMemset(memory, 0, bytes));
  return memory;
}

void release(void* memory) { cudaFree(memory); }
void copy(void* to, const void* from, std::size_t bytes) {
  check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}
void wait_for_device() { check(cudaDeviceSynchronize()); }

template <typename Kernel>
__global__ void run_row(Kernel kernel) {
  kernel(static_cast<int>(threadIdx.x));
}

template <typename Kernel>
void for_each_row(const Kernel& kernel) {
  run_row<<<1, vocabulary>>>(kernel);
}
#else
#define KERNEL

void* allocate(std::size_t bytes) { return std::calloc(bytes, 1); }
void release(void* memory) { std::free(memory); }
void copy(void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); }
void wait_for_device() {}

template <typename Kernel>
void for_each_row(const Kernel& kernel) {
  for (int row = 0; row < vocabulary; ++row) kernel(row);
}
#endif

// This class is all that libckpt needs to save and restore device memory.
class Accelerator final : public ckpt::Device {
 public:
  std::string name() const override { return "accelerator"; }
  void copy_to_host(void* host, const void* device, std::size_t bytes) override { copy(host, device, bytes); }
  void copy_to_device(void* device, const void* host, std::size_t bytes) override {
    copy(device, host, bytes);
  }
  void synchronize() override { wait_for_device(); }
#ifdef __CUDACC__
  std::optional<int> cuda_index() const override { return 0; }  // for the health guard
#endif
};

struct Buffers {
  float logits[vocabulary][vocabulary];
  float m[vocabulary][vocabulary];
  float v[vocabulary][vocabulary];
  float losses[vocabulary];
  unsigned char pairs[batch_size][2];
};

// Runs the forward pass, the backward pass and Adam for one row: the pairs that start with the byte `row`.
struct Step {
  Buffers* it;
  float rate;

  KERNEL void operator()(int row) const {
    float sum = 0, seen = 0, followers[vocabulary] = {};
    for (const float logit : it->logits[row]) sum += expf(logit);
    it->losses[row] = 0;
    for (const auto& pair : it->pairs) {
      if (pair[0] != row) continue;
      ++seen;
      ++followers[pair[1]];
      it->losses[row] += (logf(sum) - it->logits[row][pair[1]]) / batch_size;
    }
    for (int next = 0; next < vocabulary; ++next) {
      const float gradient = (seen * expf(it->logits[row][next]) / sum - followers[next]) / batch_size;
      const float m = it->m[row][next] = 0.9F * it->m[row][next] + 0.1F * gradient;
      const float v = it->v[row][next] = 0.99F * it->v[row][next] + 0.01F * gradient * gradient;
      it->logits[row][next] -= rate * m / (sqrtf(v) + 1e-8F);
    }
  }
};

double train_step(Buffers* buffers, std::mt19937& random, float rate) {
  constexpr std::string_view text = "a run that is killed goes on from its last checkpoint, bit for bit. ";
  unsigned char pairs[batch_size][2];
  for (auto& pair : pairs) std::memcpy(pair, text.data() + random() % (text.size() - 1), 2);
  copy(buffers->pairs, pairs, sizeof pairs);
  for_each_row(Step{buffers, rate});
  float losses[vocabulary];
  copy(losses, buffers->losses, sizeof losses);
  double loss = 0;
  for (const float part : losses) loss += part;
  return loss;
}

int train(const char* directory, std::int64_t steps) {
  const std::unique_ptr<Buffers, void (*)(void*)> buffers(static_cast<Buffers*>(allocate(sizeof(Buffers))),
                                                          release);
  const auto device = std::make_shared<Accelerator>();
  const auto view = [&](void* data) {
    return ckpt::TensorView{.data = data, .shape = {vocabulary, vocabulary}, .device = device};
  };
  std::mt19937 random;  // NOLINT(bugprone-random-generator-seed): every run is to be the same

  ckpt::Manager manager(directory, {.every = 20, .retention = {.keep_last = 3, .major_every = 100}});
  manager.track("model", ckpt::state_of(ckpt::Map{{"logits", view(buffers->logits)}}));
  manager.track("optimizer", ckpt::state_of(ckpt::Map{{"m", view(buffers->m)}, {"v", view(buffers->v)}}));
  manager.track("sampler", ckpt::state_of(random));

  constexpr float rate = 0.05F;
  for (ckpt::Progress at = manager.resume(); at.step < steps;) {
    const double loss = train_step(buffers.get(), random, rate);
    at.advance(batch_size);
    std::printf("step %lld loss %.9g\n", static_cast<long long>(at.step), loss);
    if (manager.after_step(at, {.loss = loss, .learning_rate = rate}).stop) return ckpt::exit_preempted;
  }
  manager.close();
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  char* end = nullptr;
  const std::int64_t steps = argc == 3 ? std::strtoll(argv[2], &end, 10) : 0;
  if (steps < 1 || *end != '\0') {
    std::fputs("usage: ckpt-train-raw DIR STEPS\n", stderr);
    return 2;
  }
  try {
    return train(argv[1], steps);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ckpt-train-raw: %s\n", error.what());
    return 1;
  }
}
