#pragma once

#include <barrier>
#include <cstring>

#include "model/model.hpp"
#include "support/basics.hpp"
#include "support/memory_ranks.hpp"

namespace model {

using Numbers = std::vector<std::int64_t>;

// Every number of a state follows from its serial, and the first one is the serial itself.
inline Numbers numbers_of(std::int64_t serial, std::int64_t count, std::int64_t first = 0) {
  Numbers numbers;
  for (std::int64_t i = first; i < first + count; ++i)
    numbers.push_back(serial + i * (serial * 7919 + 104729));
  return numbers;
}

constexpr std::int64_t weight_count = 64;
constexpr std::int64_t moment_count = 48;  // One, two or three ranks can divide this evenly.

// Less than 1 MiB is never shared between checkpoints.
inline const Numbers& frozen_numbers(bool is_large) {
  static const Numbers small = numbers_of(1, 8);
  static const Numbers large = numbers_of(1, 140'000);
  return is_large ? large : small;
}

// Host memory that reports each copy out of it, which a streamed save makes with its folder half written.
class WatchedDevice final : public ckpt::Device {
 public:
  explicit WatchedDevice(std::function<void()> on_copy) : on_copy_(std::move(on_copy)) {}

  std::string name() const override { return "watched"; }
  void synchronize() override {}
  void copy_to_device(void* device, const void* host, std::size_t bytes) override {
    std::memcpy(device, host, bytes);
  }
  void copy_to_host(void* host, const void* device, std::size_t bytes) override {
    on_copy_();
    std::memcpy(host, device, bytes);
  }

 private:
  std::function<void()> on_copy_;
};

struct JobSettings {
  int ranks = 1;
  std::int64_t every = 1;
  bool async = true;
  bool overlap = false;
  bool shares_files = false;
  bool weights_only = false;
  bool rank_0_records_alone = false;
  std::string mirror{};
  double mirror_timeout_seconds = 60;
  fs::path second_disk{};  // If it is set, the last rank has its directory there.

  // If set, it is called at each point of a save that the public API shows: a copy, a message or a log line.
  std::function<void()> on_progress{};
};

// What a trainer does in one step, besides the saves of its schedule.
struct StepPlan {
  std::int64_t serial = 0;
  bool save = false;
  bool major = false;
  std::optional<double> score{};
  bool records_score = false;  // The score comes through record(), and not with the step.
};

// One rank, with replicated weights, a frozen tensor, a shard and a number of its own.
class Trainer {
 public:
  Trainer(const fs::path& directory, const JobSettings& settings, const std::shared_ptr<ckpt::Ranks>& ranks)
      : settings_(settings),
        rank_(ranks->rank()),
        frozen_(frozen_numbers(settings.shares_files)),
        moments_(static_cast<std::size_t>(moment_count / settings.ranks)),
        manager_(directory, options_for(settings, ranks)) {
    ckpt::TensorView weights = view_of(weights_);
    if (settings.on_progress) weights.device = std::make_shared<WatchedDevice>(settings.on_progress);
    manager_.track("model", ckpt::state_of(ckpt::Map{{"weights", weights}, {"frozen", view_of(frozen_)}}));
    if (settings.weights_only) return;
    ckpt::TensorView moments = view_of(moments_);
    if (settings.ranks > 1) moments.shard = ckpt::Shard{{moment_count}, {first_moment()}};
    manager_.track("moments", ckpt::state_of(moments));
    manager_.track("own", ckpt::state_of(own_), ckpt::Scope::per_rank);
  }

  ckpt::Manager& manager() { return manager_; }
  std::int64_t serial() const { return at_.step == 0 ? 0 : weights_[0]; }
  void resume() { at_ = manager_.resume(); }

  bool holds(const Saved& saved) const {
    return at_.step == saved.step && weights_ == numbers_of(saved.serial, weight_count) &&
           frozen_ == frozen_numbers(settings_.shares_files) &&
           moments_ == numbers_of(-saved.serial, std::ssize(moments_), first_moment()) &&
           (rank_ >= saved.ranks || own_ == saved.serial * 10 + rank_);
  }

  // Returns the step's checkpoint, or what it would be, and whether it was saved.
  std::pair<Saved, bool> take_step(const StepPlan& plan) {
    manager_.before_update();
    std::ranges::copy(numbers_of(plan.serial, weight_count), weights_.begin());
    std::ranges::copy(numbers_of(-plan.serial, std::ssize(moments_), first_moment()), moments_.begin());
    own_ = plan.serial * 10 + rank_;
    at_.advance(1);

    Saved saved{.serial = plan.serial, .step = at_.step, .ranks = settings_.ranks, .score = plan.score};
    ckpt::Metrics metrics{{"serial", static_cast<double>(plan.serial)}};
    if (plan.score && !plan.records_score) metrics["score"] = *plan.score;
    bool is_saved = manager_.after_step(at_, {.loss = 1.0, .metrics = metrics}).saved;
    const bool records = plan.score && plan.records_score;
    // Rank 0 can't save shards alone, so the step that it records on needs a checkpoint.
    if (!is_saved && (plan.save || (records && settings_.rank_0_records_alone))) {
      manager_.save(at_, {.major = plan.major});
      saved.major = plan.major;
      is_saved = true;
    }
    if (records && (rank_ == 0 || !settings_.rank_0_records_alone))
      manager_.record(at_, {{"score", *plan.score}});
    return {saved, is_saved || records};
  }

 private:
  static ckpt::Options options_for(const JobSettings& settings, const std::shared_ptr<ckpt::Ranks>& ranks) {
    return {.every = settings.every,
            .health = {.enabled = false, .signals = {}},
            .async = settings.async,
            .overlap = settings.overlap,
            .threads = 1,
            .log =
                [report = settings.on_progress](ckpt::LogLevel, std::string_view) {
                  if (report) report();
                },
            .rank_timeout_seconds = 20,
            .ranks = settings.ranks > 1 ? ranks : nullptr,
            .mirror = settings.mirror,
            .mirror_timeout_seconds = settings.mirror_timeout_seconds};
  }

  static ckpt::TensorView view_of(Numbers& numbers) {
    return {
        .data = numbers.data(), .dtype = ckpt::DType::int64, .shape = {std::ssize(numbers)}, .steady = true};
  }

  std::int64_t first_moment() const { return rank_ * std::ssize(moments_); }

  JobSettings settings_;
  int rank_;
  Numbers weights_ = Numbers(weight_count);
  Numbers frozen_;
  Numbers moments_;
  std::int64_t own_ = 0;
  ckpt::Progress at_;
  ckpt::Manager manager_;
};

// One start of a training job. Its ranks are threads, and no save is under way between two calls.
class Job {
 public:
  explicit Job(JobSettings settings)
      : settings_(std::move(settings)), trainers_(static_cast<std::size_t>(settings_.ranks)) {
    if (!settings_.on_progress) return;
    ranks_.on_call = [this](int /*rank*/, const std::string& key) {
      if (!key.empty()) settings_.on_progress();
    };
  }

  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  // The ranks leave together, because rank 0 waits a while for the others.
  ~Job() {
    std::vector<std::jthread> threads;
    for (auto& it : trainers_) threads.emplace_back([&it] { it.reset(); });
  }

  // Opens the run and resumes. Returns the library's reason if it refuses.
  std::optional<std::string> start(const fs::path& directory) {
    const auto refusal = refusal_of([&](const auto& rank) {
      const bool is_apart = !settings_.second_disk.empty() && rank->rank() == settings_.ranks - 1;
      trainers_[static_cast<std::size_t>(rank->rank())] =
          std::make_unique<Trainer>(is_apart ? settings_.second_disk : directory, settings_, rank);
    });
    return refusal ? refusal : refusal_of([&](const auto& rank) { trainer(*rank).resume(); });
  }

  std::int64_t serial() const { return trainers_[0]->serial(); }
  bool holds(const Saved& saved) const {
    return std::ranges::all_of(trainers_, [&](const auto& it) { return it->holds(saved); });
  }

  // Returns the checkpoints that were saved, once all of them have been acknowledged.
  std::vector<Saved> train(const std::vector<StepPlan>& plans) {
    std::vector<Saved> acknowledged;
    std::barrier all_reduce(settings_.ranks);
    on_all_ranks([&](const auto& rank) {
      try {
        for (const StepPlan& plan : plans) {
          all_reduce.arrive_and_wait();  // As under DDP, no rank updates before all have begun the step.
          const auto [saved, is_saved] = trainer(*rank).take_step(plan);
          if (rank->rank() != 0) continue;
          if (is_saved) acknowledged.push_back(saved);
          unsaved_ = is_saved ? std::nullopt : std::optional(saved);
        }
      } catch (...) {
        all_reduce.arrive_and_drop();
        throw;
      }
      trainer(*rank).manager().wait();
    });
    return acknowledged;
  }

  // Returns the checkpoint that closing has saved, if the last step had none.
  std::vector<Saved> close() {
    on_all_ranks([&](const auto& rank) { trainer(*rank).manager().close(); });
    return unsaved_ ? std::vector{*unsaved_} : std::vector<Saved>{};
  }

 private:
  using Body = std::function<void(const std::shared_ptr<MemoryJob::Rank>&)>;

  Trainer& trainer(const ckpt::Ranks& rank) { return *trainers_[static_cast<std::size_t>(rank.rank())]; }

  void on_all_ranks(const Body& body) {
    for (const std::string& error : ranks_.run(settings_.ranks, body))
      require(error.empty(), "a rank failed: " + error);
  }

  // A rank that waited in vain has hung, which is no refusal.
  std::optional<std::string> refusal_of(const Body& body) {
    std::optional<std::string> refusal;
    on_all_ranks([&](const auto& rank) {
      try {
        body(rank);
      } catch (const ckpt::Error& error) {
        if (error.code() == ckpt::ErrorCode::rank_lost) throw;
        if (rank->rank() == 0) refusal = error.what();
      }
    });
    return refusal;
  }

  JobSettings settings_;
  MemoryJob ranks_;
  std::vector<std::unique_ptr<Trainer>> trainers_;
  std::optional<Saved> unsaved_;
};

}  // namespace model
