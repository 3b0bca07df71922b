#pragma once

#include <random>

#include "model/job.hpp"

namespace model {

// The standard distributions differ between libraries, and a seed must mean the same history everywhere.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  int between(int low, int high) {
    return low + static_cast<int>(below(static_cast<std::size_t>(high - low) + 1));
  }
  std::size_t below(std::size_t count) { return engine_() % count; }
  bool one_in(std::size_t count) { return below(count) == 0; }

  template <typename T>
  void shuffle(std::vector<T>& items) {
    for (std::size_t count = items.size(); count > 1; --count)
      std::swap(items[count - 1], items[below(count)]);
  }

 private:
  std::mt19937_64 engine_;
};

inline ckpt::Logger no_log() {
  return [](ckpt::LogLevel, std::string_view) {};
}

inline ckpt::Store store_in(const fs::path& directory) { return ckpt::Store(directory, no_log()); }

// A real run in a temporary folder, with the model of it, and the checks that compare the two.
struct World {
  World(std::uint64_t seed, std::string& trace) : dice(seed), shares_files(dice.one_in(3)), trace_(trace) {
    fs::create_directory(directory);
  }
  virtual ~World() = default;

  void note(const std::string& text) { trace_ += " " + text; }
  ckpt::Store store() const { return store_in(directory); }
  std::int64_t next_serial() { return ++last_serial_; }
  fs::path new_folder() { return temp_ / ("folder-" + std::to_string(next_serial())); }

  // No two scores are the same, so that the best ones are known.
  double new_score() {
    const double whole_part = dice.between(0, 99);
    return whole_part + static_cast<double>(next_serial()) / 1e6;
  }

  // Returns a random checkpoint that is still there and passes the filter, or null.
  Saved* pick(const std::function<bool(const Saved&)>& filter) {
    std::vector<Saved*> found;
    for (Saved& it : model.saved) {
      if (!it.gone && filter(it)) found.push_back(&it);
    }
    return found.empty() ? nullptr : found[dice.below(found.size())];
  }

  // Adds new checkpoints to the model, with the folders that the library has given them.
  virtual void acknowledge(std::vector<Saved> checkpoints) {
    const std::vector<ckpt::CheckpointInfo> infos = store().list(true);
    for (Saved& it : checkpoints) {
      if (const ckpt::CheckpointInfo* info = with_serial(infos, it.serial)) take_folder(it, *info);
      note("saved " + it.name() + (it.major ? " major" : "") + (it.id.empty() ? "" : " as " + it.id) +
           (it.score ? " score " + std::to_string(*it.score) : "") + ";");
      model.add(std::move(it));
    }
  }

  static const ckpt::CheckpointInfo* with_serial(const std::vector<ckpt::CheckpointInfo>& infos,
                                                 std::int64_t serial) {
    const auto found = std::ranges::find_if(infos, [&](const ckpt::CheckpointInfo& it) {
      return it.metadata && it.metadata->metrics.at("serial") == static_cast<double>(serial);
    });
    return found == infos.end() ? nullptr : &*found;
  }

  // Whether the library has left in `run` every file of the checkpoint that the test has not taken away.
  static bool is_there(const Saved& it, const fs::path& run) {
    return !it.id.empty() && std::ranges::all_of(it.files, [&](const std::string& file) {
      const bool was_taken = it.harm && it.harm->kind == Harm::Kind::missing && it.harm->file == file;
      return was_taken || fs::exists(run / it.id / file);
    });
  }

  // The main invariant: whatever is promised is in `run`, and loads to the bits that were saved.
  void check_promises(const fs::path& run) {
    for (Saved& it : model.saved) {
      const std::string promise = it.gone ? "" : model.promise_for(it);
      if (promise.empty()) continue;
      require(is_there(it, run), "deleted, though " + promise + ": " + it.name());
      if (it.is_whole() && !std::exchange(it.was_read, true)) check_bits(it, run);
    }
  }

  virtual void check() {
    check_promises(directory);
    for (Saved& it : model.saved) {
      if (it.gone || is_there(it, directory)) continue;
      it.gone = true;
      note("[" + it.name() + " is gone]");
    }
  }

  void read_all_again() {
    for (Saved& it : model.saved) it.was_read = false;
  }

  // Checks that a job has resumed from the newest checkpoint on the live line that `must_resume`, or from a
  // newer one, and has all its bits.
  void check_resumed(const Job& started, const std::function<bool(const Saved&)>& must_resume) {
    note("at #" + std::to_string(started.serial()) + ";");
    for (const Saved* it : model.live()) {
      if (it->serial == started.serial()) {
        require(started.holds(*it), "resumed with other bits than were saved: " + it->name());
        return;
      }
      require(!must_resume(*it), "resume passed over a whole checkpoint: " + it->name());
    }
    require(started.serial() == 0, "resumed from a checkpoint that is not on the live line");
  }

  void check_bits(const Saved& it, const fs::path& run) const {
    const ckpt::Checkpoint checkpoint = store_in(run).open(it.id);
    const auto holds = [&](const ckpt::Value& tensor, const Numbers& expected) {
      Numbers numbers(expected.size());
      checkpoint.read_into(
          tensor.as<ckpt::SavedTensor>(),
          {.data = numbers.data(), .dtype = ckpt::DType::int64, .shape = {std::ssize(numbers)}});
      return numbers == expected;
    };
    const auto& weights = checkpoint.state().at("model").as<ckpt::Map>();
    require(checkpoint.info().step == it.step &&
                holds(weights.at("weights"), numbers_of(it.serial, weight_count)) &&
                holds(weights.at("frozen"), frozen_numbers(shares_files)) &&
                (it.weights_only ||
                 holds(checkpoint.state().at("moments"), numbers_of(-it.serial, moment_count))),
            "loaded with other bits than were saved: " + it.name());
  }

 private:
  TempDir temp_;

 public:
  Dice dice;
  const bool shares_files;
  fs::path directory = temp_ / "run";
  Model model;
  std::unique_ptr<Job> job;

 private:
  void take_folder(Saved& it, const ckpt::CheckpointInfo& info) {
    // A folder's name is free again once its checkpoint has been deleted.
    for (Saved& older : model.saved) {
      if (older.id == info.id) older.id.clear();
    }
    it.id = info.id;
    it.major |= info.metadata->kind == ckpt::Kind::major;
    for (const auto& file : fs::directory_iterator(info.path)) {
      if (file.path().filename() != "metrics.json") it.files.push_back(file.path().filename());
    }
    std::ranges::sort(it.files);
  }

  std::string& trace_;
  std::int64_t last_serial_ = 0;
};

}  // namespace model
