#include <regex>
#include <set>

#include "support/commit.hpp"
#include "support/simulated_store.hpp"

namespace {

using Disk = SimulatedFileSystem;

// The store has lost or damaged something in a power cut. Any other exception is a fault of the test or of a
// call.
struct BrokenPromise : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What users can see of a store, as named facts. A checkpoint is a fact only if all its bytes are right.
using Facts = std::map<std::string, std::string>;

Facts facts_of(Disk& disk) {
  if (!disk.status("/runs/gpt")) return {};
  Store store = store_on(disk);
  Facts facts;
  if (const Retention policy = store.policy(); policy.keep_last)
    facts["policy"] = std::to_string(*policy.keep_last);
  if (store.status().finished) facts["finished"] = "yes";
  for (const CheckpointInfo& info : store.verify()) {
    if (info.status == Status::incomplete) continue;
    if (info.status != Status::ok || !info.metadata)
      throw BrokenPromise(info.id + " is damaged: " + info.problem);
    facts[info.id] =
        fmt::format("live {}, pinned {}, metrics {}", info.live, info.pinned, info.metadata->metrics.size());
    if (info.live) facts["latest"] = info.id;
  }
  return facts;
}

struct Action {
  std::function<void(Disk&)> run;
  // If this is set, the process dies after a rename to this name, so the action is never acknowledged.
  std::string killed_after{};
};

void train_on(Disk& disk, int steps, bool close = false) {
  ToyTrainer trainer(context_on(disk), orderly({.every = 1, .retention = {.keep_last = 3}}));
  trainer.train_to(trainer.resume() + steps);
  if (close) trainer.manager.close();
}

// An action that touches this path dies there.
constexpr const char* process_dies = "/the process dies";

// Nothing follows the commit, so no later fsync can make up for a missing one.
void save_one(Disk& disk, std::int64_t step) {
  const Context context = context_on(disk);
  StoreWriter writer(context, {.keep_last = 3});
  std::vector<float> weights = ToyTrainer::weights_at(step);
  Snapshot snapshot({{"model", Map{{"weights", view(weights)}}}}, {});
  commit(writer, {.at = {.step = step}}, [&](const Path& folder, Manifest& manifest) {
    const Written written = SnapshotWriter(1).write(snapshot, disk, folder / data_name(0), false);
    write_index(written, snapshot.trees, disk, folder, manifest);
  });
  disk.status(process_dies);
}

const PruneOptions prune_hard{.overrides = {.keep_last = 1, .keep_abandoned_for = std::chrono::seconds(0)}};

const std::vector<Action> story{
    {[](Disk& disk) { train_on(disk, 1); }},
    {[](Disk& disk) { train_on(disk, 1); }},
    {[](Disk& disk) { store_on(disk).pin("1"); }},
    {[](Disk& disk) { train_on(disk, 1); }},
    {[](Disk& disk) { train_on(disk, 1); }},
    {[](Disk& disk) { train_on(disk, 1, true); }},
    {[](Disk& disk) { store_on(disk).record("4", {{"val", 1}}); }},
    {[](Disk& disk) { store_on(disk).set_policy({.keep_last = 5}); }},
    {[](Disk& disk) { store_on(disk).rollback("3"); }},
    {[](Disk& disk) { store_on(disk).undo_rollback(); }},
    {[](Disk& disk) { store_on(disk).rollback("3"); }},
    {[](Disk& disk) { train_on(disk, 1); }},
    {[](Disk& disk) { store_on(disk).unpin("1"); }},
    {[](Disk& disk) { store_on(disk).undo_rollback(); }, "state.json"},
    {[](Disk& disk) { store_on(disk).prune(prune_hard); }},
    {[](Disk& disk) { save_one(disk, 6); }, "manifest.json"},
    {[](Disk& disk) { store_on(disk).prune(prune_hard); }},
    {[](Disk& disk) { save_one(disk, 7); }, "manifest.json"},
    {[](Disk& disk) { train_on(disk, 0); }},
    {[](Disk& disk) { save_one(disk, 8); }},
};

// Plays the story, and checks what the disk could hold if the power were cut before each change.
class PowerCuts {
 public:
  // `removed_sync` names a kind of fsync that does nothing in this run.
  explicit PowerCuts(std::string removed_sync = "") : removed_sync_(std::move(removed_sync)) {}

  // Plays the first `actions` of the story. Throws BrokenPromise at the first loss.
  void run(std::size_t actions = story.size()) {
    Disk rehearsal;
    std::vector<Facts> after;
    for (const Action& action : story) {
      action.run(rehearsal);
      after.push_back(facts_of(rehearsal));
    }
    Disk disk;
    allowed_ = {{}};
    for (std::size_t next = 0; next < actions; ++next) {
      allowed_.push_back(after[next]);
      play(story[next], disk);
      if (story[next].killed_after.empty()) allowed_ = {after[next]};
      if (since_skipped_ < never) since_skipped_ = 0;
      cut(disk);
      if (failure_) std::rethrow_exception(failure_);
    }
  }

  std::set<std::string> sync_kinds;
  int operations = 0;
  int cuts = 0;
  int cuts_in_recovery = 0;

 private:
  static std::string kind_of(const Disk::Operation& operation) {
    static const std::regex varying(R"(step-[-\d]+|\.[0-9a-f]{16})");
    return operation.name + " " + std::regex_replace(operation.path.native(), varying, "*");
  }

  void play(const Action& action, Disk& disk) {
    std::string previous = "the start";
    bool dead = false;
    disk.hook = [&](Disk::Operation& operation) {
      if (dead) throw SystemError(EIO, "outlive", operation.path);
      dead = operation.path == process_dies ||
             (operation.name == "renamed" && operation.path.filename() == action.killed_after);
      if (!operation.changes) return;
      ++operations;
      cut(disk);
      const std::string kind = kind_of(operation) + " after " + std::exchange(previous, kind_of(operation));
      // A prune takes its lock anew every half second, so what follows a removal depends on the clock.
      if (operation.name == "rmdir") previous = "the start";
      ++since_skipped_;
      if (!operation.name.starts_with("sync")) return;
      sync_kinds.insert(kind);
      operation.skip = kind == removed_sync_;
      if (operation.skip) since_skipped_ = 0;
    };
    try {
      action.run(disk);
    } catch (const Error&) {
      if (!dead) throw;
    }
    disk.hook = {};
  }

  static std::string value_in(const Facts& facts, const std::string& name) {
    return facts.contains(name) ? facts.at(name) : "absent";
  }

  // Each fact is as it was before the action under way, or as it will be after it.
  static void check(const Facts& found, const std::vector<Facts>& allowed) {
    Facts names = found;
    for (const Facts& facts : allowed) names.insert(facts.begin(), facts.end());
    for (const auto& [name, unused] : names) {
      const std::string value = value_in(found, name);
      if (std::ranges::none_of(allowed, [&](const Facts& it) { return value_in(it, name) == value; }))
        throw BrokenPromise(name + " is " + value);
    }
  }

  // Keeps the first failure for run() to throw. Most checks run in a hook, where the library could catch it.
  void keep_failure_of(const std::function<void()>& checks) {
    if (failure_) return;
    std::exception_ptr failure;
    try {
      checks();
    } catch (const Error& error) {
      // No fault is injected into an image, so the store itself no longer opens or resumes.
      failure = std::make_exception_ptr(BrokenPromise(error.what()));
    } catch (...) {
      failure = std::current_exception();
    }
    if (!failure_) failure_ = failure;
  }

  void cut(const Disk& disk) {
    // A missing fsync should show soon after it, so the other cuts are left out to save time.
    if (!removed_sync_.empty() && since_skipped_ > 12) return;
    for (const double survival : {0.0, 1.0, 0.5, 0.5, 0.5, 0.7, 0.7, 0.3}) {
      ++cuts;
      const auto image = disk.after_power_cut(random_, survival);
      keep_failure_of([&] {
        const Facts found = facts_of(*image);
        check(found, allowed_);
        recover(*image, found, removed_sync_.empty() && survival == 0.3);
      });
    }
  }

  // Starts the trainer on the image, which is all the recovery there is. With `cut_again`, the power also
  // fails during that start.
  void recover(Disk& image, Facts found, bool cut_again) {
    found.erase("finished");
    const auto check_unchanged = [&](Disk& disk) {
      Facts now = facts_of(disk);
      now.erase("finished");
      if (!found.contains("policy")) now.erase("policy");
      check(now, {found});
    };
    image.hook = [&](Disk::Operation& operation) {
      if (!cut_again || !operation.changes) return;
      ++cuts_in_recovery;
      const auto again = image.after_power_cut(random_, 0.5);
      keep_failure_of([&] {
        check_unchanged(*again);
        recover(*again, found, false);
      });
    };
    {
      ToyTrainer trainer(context_on(image), orderly({.retention = {.keep_last = 3}}));
      const std::int64_t expected = found.contains("latest") ? std::stoll(found.at("latest").substr(5)) : 0;
      if (trainer.resume() != expected || !trainer.is_intact())
        throw BrokenPromise("resumed from the wrong state");
    }
    image.hook = {};
    check_unchanged(image);
    if (has_litter(image)) throw BrokenPromise("recovery left litter");
  }

  std::string removed_sync_;
  static constexpr int never = 1'000'000;
  int since_skipped_ = never;  // changes since a skipped fsync, or since the end of a later action
  std::mt19937 random_{1};
  std::vector<Facts> allowed_;
  std::exception_ptr failure_;
};

}  // namespace

TEST_CASE("a power cut at any operation, and again in recovery, loses nothing that was acknowledged",
          "[exhaustive][slow]") {
  PowerCuts whole;
  REQUIRE_NOTHROW(whole.run());
  CHECK(whole.cuts_in_recovery > whole.operations);
  std::printf("%d operations, %d power cuts, %d more in recovery, %zu kinds of fsync\n", whole.operations,
              whole.cuts, whole.cuts_in_recovery, whole.sync_kinds.size());

  for (const std::string& kind : whole.sync_kinds) {
    INFO("without " << kind);
    CHECK_THROWS_AS(PowerCuts(kind).run(), BrokenPromise);
  }
}

TEST_CASE("a power cut in the first two saves or in a pin loses nothing that was acknowledged",
          "[exhaustive]") {
  PowerCuts start;
  REQUIRE_NOTHROW(start.run(3));
  CHECK(start.cuts_in_recovery > start.operations);
}
