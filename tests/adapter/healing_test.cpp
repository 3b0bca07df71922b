// The example heals itself: from poisoned data alone, and from every kind of fault in one job.
#include <csignal>
#include <numeric>
#include <thread>

#include "adapter/support.hpp"
#include "support/memory_cgroup.hpp"

namespace {

constexpr std::size_t bytes_per_step = 1024;

struct Stretch {
  std::size_t after_batch;
  std::size_t batches;
};

// The words are drawn at random, so that no amount of training learns the text by heart. Each stretch of
// poison is put in between them, and holds random bytes.
std::string poisoned_text(std::size_t batches, const std::vector<Stretch>& stretches) {
  std::istringstream source(read_text(fixed_text / "text.txt"));
  const std::vector<std::string> words{std::istream_iterator<std::string>(source), {}};
  std::mt19937 random(1);
  std::string text;
  while (text.size() < batches * bytes_per_step) text += words[random() % words.size()] + ' ';
  for (const Stretch& it : stretches) {
    std::string poison(it.batches * bytes_per_step, 0);
    std::ranges::generate(poison, [&] { return static_cast<char>(random()); });
    text.insert(it.after_batch * bytes_per_step, poison);
  }
  return text;
}

double mean_of_last_losses(const std::string& log) {
  constexpr int count = 200;
  const auto losses = losses_in(log);
  const auto add = [](double sum, const auto& it) { return sum + std::stod(it.second); };
  return std::accumulate(std::prev(losses.end(), count), losses.end(), 0.0, add) / count;
}

// Two ranks of the example under `ckpt run` and torchrun, with a mirror and a limit on their memory.
class SupervisedJob {
 public:
  static constexpr std::int64_t steps = 700;

  SupervisedJob() {
    write_text(temp_ / "text", poisoned_text(steps + 200, {{.after_batch = 260, .batches = 70}}));
    write_text(temp_ / "rank.sh",
               "echo $$ >rank$RANK.pid\n"
               "[ -e alerts ] || leak='--leak-mib 4'\n"
               "exec ckpt-train-lm --dir gpt --mirror \"$PWD/mirror\" --data text --in-order --rewind "
               "--batch-size 8 --keep-last 3 --major-every 100 $leak --steps " +
                   std::to_string(steps));
  }
  SupervisedJob(const SupervisedJob&) = delete;
  SupervisedJob& operator=(const SupervisedJob&) = delete;
  ~SupervisedJob() {
    if (supervisor_ > 0 && kill(-supervisor_, SIGKILL) == 0) wait_for(supervisor_);
  }

  void start() {
    const std::string script =
        "cd " + shell_word(temp_.path) +
        "; PATH=" + shell_word(fs::canonical("/proc/self/exe").parent_path()) +
        ":$PATH exec ckpt run gpt --backoff 0 --stall-timeout 10 --on-event 'echo $CKPT_EVENT >>alerts' -- "
        "torchrun --standalone --no-python --nproc-per-node 2 sh rank.sh >log 2>>errors";
    fs::remove(temp_ / "log");
    supervisor_ = start_child([&] {
      setsid();
      cgroup_.join();
      return execlp("sh", "sh", "-c", script.c_str(), nullptr);
    });
  }

  void wait_for_step(std::int64_t step) const {
    const std::string line = "step " + std::to_string(step) + " ";
    while (read_text(temp_ / "log").find(line) == std::string::npos) {
      siginfo_t ended{};
      waitid(P_PID, supervisor_, &ended, WEXITED | WNOHANG | WNOWAIT);
      if (ended.si_pid != 0) FAIL("the job ended before " << line << "\n" << errors());
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }

  void signal_rank(int rank, int signal) const {
    kill(std::stoi(read_text(temp_ / ("rank" + std::to_string(rank) + ".pid"))), signal);
  }
  void preempt() const { kill(supervisor_, SIGTERM); }
  int wait_for_end() { return wait_for(std::exchange(supervisor_, 0)); }

  fs::path run() const { return temp_ / "gpt"; }
  fs::path mirror() const { return temp_ / "mirror"; }
  std::string errors() const { return read_text(temp_ / "errors"); }
  std::string alerts() const { return read_text(temp_ / "alerts"); }

 private:
  MemoryCgroup cgroup_{1100};
  TempDir temp_;
  pid_t supervisor_ = 0;
};

}  // namespace

TEST_CASE("on a poisoned text, the example ends within 2% of the loss on a clean one", "[slow]") {
  const TempDir temp;
  const auto train = [&](const char* name, const std::vector<Stretch>& poison, const std::string& flags) {
    write_text(temp / "text", poisoned_text(1500, poison));
    const Outcome outcome = run_shell(train_lm(
        temp / name, "--steps 1200 --keep-last 3 --in-order --data " + shell_word(temp / "text") + flags));
    INFO(outcome.err);
    REQUIRE(outcome.status == 0);
    return mean_of_last_losses(outcome.out);
  };
  const std::vector<Stretch> poison{{.after_batch = 200, .batches = 70}, {.after_batch = 450, .batches = 70}};
  const double clean = train("clean", {}, " --rewind"), healed = train("healed", poison, " --rewind"),
               unhealed = train("unhealed", poison, "");
  CAPTURE(clean, healed, unhealed);
  CHECK(healed < 1.02 * clean);
  CHECK(unhealed > 1.02 * clean);
  CHECK_THAT(read_text(temp / "clean/events.jsonl"), !ContainsSubstring("rewound"));
  CHECK_THAT(read_text(temp / "unhealed/events.jsonl"), ContainsSubstring("diverged"));
}

TEST_CASE("killed again and again on its way through a rewind, the example ends with the same bits",
          "[slow]") {
  const TempDir temp;
  write_text(temp / "text", poisoned_text(400, {{.after_batch = 150, .batches = 70}}));
  const std::string flags =
      "--steps 220 --keep-last 6 --in-order --rewind --data " + shell_word(temp / "text");
  REQUIRE(run_shell(train_lm(temp / "unbroken", flags)).status == 0);

  // Each start is killed as soon as it has printed the next of these.
  for (const char* line : {"the loss went", "has diverged", "step 142 ", "leaves out", "step 131 "}) {
    const Outcome killed =
        run_shell("cd " + shell_word(temp.path) + "; rm -f log; " + train_lm("killed", flags) +
                  " >log 2>&1 & until grep -qs " + shell_word(line) +
                  " log || ! kill -0 $!; do sleep 0.01; done; kill -9 $!; wait $!");
    CAPTURE(line, read_text(temp / "log"));
    REQUIRE(killed.status == 137);
  }
  REQUIRE(run_shell(train_lm(temp / "killed", flags)).status == 0);
  CHECK(stored_state(temp / "killed") == stored_state(temp / "unbroken"));
}

TEST_CASE("a job of two ranks gets through every kind of fault to its last step", "[slow]") {
  SupervisedJob job;
  job.start();  // This start leaks until the kernel kills it.

  job.wait_for_step(190);
  job.signal_rank(1, SIGSTOP);

  job.wait_for_step(430);  // The poison lies before this step.
  job.preempt();
  REQUIRE(job.wait_for_end() == ckpt::exit_preempted);
  damage_data(ckpt::Store(job.run()).find("latest").path);
  job.start();

  job.wait_for_step(570);
  for (const int rank : {0, 1}) job.signal_rank(rank, SIGSTOP);
  fs::remove_all(job.run());
  job.signal_rank(1, SIGKILL);
  job.signal_rank(0, SIGKILL);

  const int status = job.wait_for_end();
  INFO(job.errors());
  REQUIRE(status == 0);
  CHECK_THAT(job.alerts(),
             Catch::Matchers::Matches("(stalled\n)?oom\nstalled\n(spike\ndiverged\nrewound\n)+preempted\n"
                                      "(oom|crash)\n"));
  CHECK_THAT(job.errors(), ContainsSubstring("stopped after step") && ContainsSubstring("damaged"));
  for (const fs::path& copy : {job.run(), job.mirror()}) {
    const nlohmann::json latest = run_ckpt({"inspect", copy, "--json"}).json();
    CHECK(latest.at("step") == SupervisedJob::steps);
    CHECK(latest.at("loss") < 3);
    CHECK(run_ckpt({"verify", copy}).status == 0);
  }
  // The log from before the disk was wiped has come back from the mirror.
  CHECK_THAT(run_ckpt({"log", job.run()}).out, ContainsSubstring("stalled") && ContainsSubstring("rewound"));
  if (const char* page = std::getenv("CKPT_TEST_REPORT"))
    CHECK(run_ckpt({"report", job.run(), "-o", page}).status == 0);
}
