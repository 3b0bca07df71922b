#pragma once

#include "model/training_actions.hpp"

// What disks, caches, copy tools and time do to a run's files.
namespace model {

// Writing in place keeps hard links, so it reaches every checkpoint that shares the file.
inline bool harm_a_file(World& world, Harm::Kind kind) {
  Saved* victim = world.pick(&Saved::is_whole);
  if (!victim) return false;
  std::vector<std::string> files = victim->files;
  if (kind == Harm::Kind::flipped)
    std::erase_if(files, [](const std::string& it) { return it.ends_with(".json"); });
  const fs::path path = world.directory / victim->id / files[world.dice.below(files.size())];

  std::vector<std::pair<Saved*, std::string>> holders;
  for (Saved& it : world.model.saved) {
    if (it.gone || (kind == Harm::Kind::missing && &it != victim)) continue;
    for (const std::string& file : it.files) {
      std::error_code is_missing;
      if (!fs::equivalent(path, world.directory / it.id / file, is_missing)) continue;
      if (it.harm) return false;
      holders.emplace_back(&it, file);
    }
  }
  Harm harm{.kind = kind, .serial = world.next_serial(), .original = read_text(path)};
  const std::size_t offset = world.dice.below(harm.original.size());
  if (kind == Harm::Kind::flipped) flip_bit(path, offset, world.dice.between(0, 7));
  if (kind == Harm::Kind::shortened) fs::resize_file(path, offset);
  if (kind == Harm::Kind::missing) fs::remove(path);
  for (const auto& [it, file] : holders) {
    harm.file = file;
    it->harm = harm;
    it->may_be_on_record |= kind == Harm::Kind::flipped;
    world.note(file + " of " + it->name() + ";");
  }
  return true;
}

inline bool flip_a_bit(World& world) { return harm_a_file(world, Harm::Kind::flipped); }
inline bool shorten_a_file(World& world) { return harm_a_file(world, Harm::Kind::shortened); }
inline bool remove_a_file(World& world) { return harm_a_file(world, Harm::Kind::missing); }

inline bool bring_a_file_back(World& world) {
  const Saved* chosen = world.pick([](const Saved& it) { return it.harm.has_value(); });
  if (!chosen) return false;
  const std::int64_t serial = chosen->harm->serial;
  for (Saved& it : world.model.saved) {
    if (it.gone || !it.harm || it.harm->serial != serial) continue;
    write_text(world.directory / it.id / it.harm->file, it.harm->original);
    world.note(it.harm->file + " of " + it.name() + ";");
    it.harm.reset();
    it.was_read = false;
  }
  return true;
}

// The public API has no clock to set, so the files are made older instead.
inline bool let_a_day_pass(World& world) {
  const auto yesterday = fs::file_time_type::clock::now() - std::chrono::hours(25);
  for (const auto& entry : fs::recursive_directory_iterator(world.directory))
    fs::last_write_time(entry.path(), yesterday);
  for (Saved& it : world.model.saved) {
    if (it.harm) it.harm->is_a_day_old = true;
  }
  return true;
}

// With files missing, a prune may refuse. What it deletes is judged once they are all there.
inline void try_to_prune(World& world, const fs::path& run) {
  try {
    store_in(run).prune();
  } catch (const ckpt::Error&) {
    world.note("prune refused;");
  }
}

inline bool prune_without_state_file(World& world) {
  const fs::path path = world.directory / "state.json";
  if (!fs::exists(path)) return false;
  const fs::path aside = world.new_folder();
  fs::rename(path, aside);
  try_to_prune(world, world.directory);
  fs::rename(aside, path);
  for (const Saved& it : world.model.saved)
    require(it.gone || World::is_there(it, world.directory), "deleted with state.json missing: " + it.name());
  return true;
}

// A backup that is older than a trainer's checkpoints must neither set the run back nor get them deleted.
inline bool restore_an_old_state_file(World& world) {
  stop(world);
  const fs::path path = world.directory / "state.json";
  if (!fs::exists(path)) return false;
  const std::string backup = read_text(path);
  if (!train(world)) return false;
  stop(world);
  const std::string current = read_text(path);
  if (current == backup) return false;
  write_text(path, backup);
  try_to_prune(world, world.directory);
  {
    Job job(random_settings(world));
    if (const auto refusal = job.start(world.directory)) {
      require(refusal->find("ckpt repair") != std::string::npos,
              "resume refused with no advice: " + *refusal);
    } else {
      world.check_resumed(job, &Saved::must_resume);
    }
  }
  write_text(path, current);
  return true;
}

// A trainer that starts on a part of a run either refuses, or takes the newest checkpoint that is whole
// there.
inline void resume_from_a_part(World& world, const fs::path& run) {
  // Checkpoints with no state.json can be a new run's starting point, whose trainer knows of no pins and no
  // rollbacks. That one gets a copy of its own.
  const bool has_state = fs::exists(run / "state.json");
  const fs::path place = has_state ? run : world.new_folder();
  if (!has_state) copy_tree(run, place);
  std::vector<std::int64_t> whole;
  for (const Saved& it : world.model.saved) {
    if (it.must_resume() && World::is_there(it, run)) whole.push_back(it.serial);
  }
  Job job(random_settings(world));
  if (job.start(place)) return world.note("resume refused;");
  if (has_state)
    return world.check_resumed(job,
                               [&](const Saved& it) { return std::ranges::count(whole, it.serial) > 0; });
  const Saved* resumed = world.model.find(job.serial());
  require(resumed ? job.holds(*resumed) : whole.empty(), "a part of a run resumed to the wrong state");
}

// Takes a run to another folder, one file at a time, as cp, mv, rsync and rclone do.
class Transfer {
 public:
  Transfer(World& world, bool moves)
      : world_(world), source_(world.directory), target_(world.new_folder()), moves_(moves) {
    fs::create_directory(target_);
    for (const auto& entry : fs::recursive_directory_iterator(source_)) {
      if (entry.is_regular_file()) files_.push_back(entry.path().lexically_relative(source_));
    }
    std::ranges::sort(files_);
    const int order = world.dice.between(0, 3);
    if (order == 1) std::ranges::reverse(files_);
    if (order >= 2) world.dice.shuffle(files_);
    if (order == 3)
      std::ranges::stable_partition(files_, [](const fs::path& it) { return it.extension() != ".data"; });
    keeps_times_ = world.dice.one_in(2);
    world.note(std::array{"by name", "backwards", "in random order", "data last"}.at(
        static_cast<std::size_t>(order)));
  }

  void run() {
    for (int cuts = world_.dice.between(1, 3); cuts > 0 && done_ < files_.size(); --cuts) {
      send_until(done_ + world_.dice.below(files_.size() - done_));
      stand_still();
    }
    send_until(files_.size());
    if (!moves_) world_.check_promises(source_);
    fs::remove_all(source_);
    world_.directory = target_;
    world_.read_all_again();
  }

 private:
  void send_until(std::size_t end) {
    for (; done_ < end; ++done_) {
      const fs::path from = source_ / files_[done_];
      const fs::path to = target_ / files_[done_];
      if (!fs::exists(from)) continue;  // A prune has deleted it.
      fs::create_directories(to.parent_path());
      fs::remove(to);
      if (moves_) {
        fs::rename(from, to);
      } else {
        fs::copy_file(from, to);
        if (keeps_times_) fs::last_write_time(to, fs::last_write_time(from));
      }
    }
  }

  void stand_still() {
    const fs::path& next = files_[done_];
    // Half of ckpt.toml is another valid policy, which nothing could tell from the operator's own.
    const bool is_torn = world_.dice.one_in(3) && next != "ckpt.toml" && fs::exists(source_ / next);
    world_.note((is_torn ? "| cut within " : "| cut before ") + next.native() + ";");
    if (is_torn) {
      const std::string bytes = read_text(source_ / next);
      write_text(target_ / next, bytes.substr(0, bytes.size() / 2));
    }
    try_to_prune(world_, source_);
    try_to_prune(world_, target_);
    if (is_torn || !world_.dice.one_in(3)) return;
    const bool at_source = moves_ && world_.dice.one_in(2);
    world_.note(at_source ? "a trainer at the source:" : "a trainer at the target:");
    resume_from_a_part(world_, at_source ? source_ : target_);
  }

  World& world_;
  fs::path source_;
  fs::path target_;
  bool moves_;
  bool keeps_times_ = false;
  std::vector<fs::path> files_;
  std::size_t done_ = 0;
};

inline bool transfer(World& world, bool moves) {
  stop(world);
  if (world.model.saved.empty()) return false;
  Transfer(world, moves).run();
  return true;
}

inline bool copy_the_run(World& world) { return transfer(world, false); }
inline bool move_the_run(World& world) { return transfer(world, true); }

}  // namespace model
