#include <random>

#include "base/names.hpp"
#include "mirror/download.hpp"
#include "mirror/removal.hpp"
#include "mirror/support.hpp"
#include "mirror/uploader.hpp"
#include "support/simulated_file_system.hpp"

namespace mirror_faults {
namespace {

// Passes calls on to a directory, and lets a test act before and after each. As with a bucket, the files of
// one call go one at a time and in no promised order.
class WatchedRemote final : public Remote {
 public:
  explicit WatchedRemote(const fs::path& directory)
      : real_(directory_remote(real_file_system(), directory)) {}

  Listing list(const std::string& folder) override {
    Listing listing;
    call("list " + folder, [&] { listing = real_->list(folder); });
    return listing;
  }
  void put(const Path& local, const std::vector<std::string>& names) override {
    for (const std::string& name : in_order(names)) {
      call("put " + name, [&] { real_->put(local, {name}); });
      bytes_put += fs::file_size(local / name);
    }
  }
  void get(const std::vector<std::string>& names, const Path& local) override {
    for (const std::string& name : in_order(names)) call("get " + name, [&] { real_->get({name}, local); });
  }
  void read(const std::string& name, std::uint64_t offset, std::uint64_t size, const Sink& sink) override {
    call("read " + name, [&] { real_->read(name, offset, size, sink); });
  }
  void copy(const std::string& from, const std::string& to, bool may_link) override {
    call("copy " + to, [&] { real_->copy(from, to, may_link); });
  }
  void remove(const std::vector<std::string>& names) override {
    for (const std::string& name : in_order(names)) call("remove " + name, [&] { real_->remove({name}); });
  }

  // `before` returns false to have the call do nothing and report success, as rclone may.
  std::function<bool(const std::string&)> before = [](const std::string&) { return true; };
  std::function<void(const std::string&)> after = [](const std::string&) {};
  bool is_reversed = false;
  std::uint64_t bytes_put = 0;

 private:
  std::vector<std::string> in_order(std::vector<std::string> names) const {
    if (is_reversed) std::ranges::reverse(names);
    return names;
  }

  void call(const std::string& what, const std::function<void()>& action) {
    const std::scoped_lock guard(mutex_);
    if (before(what)) action();
    after(what);
  }

  std::shared_ptr<Remote> real_;
  std::mutex mutex_;
};

struct Sender {
  explicit Sender(const MirroredRun& run)
      : remote(std::make_shared<WatchedRemote>(run.mirror)),
        context{run.local, Log::silent()},
        mirror(context, parse_address(run.mirror), remote) {}

  std::shared_ptr<WatchedRemote> remote;
  Context context;
  Mirror mirror;
  Link link{context, mirror};
  std::optional<Uploader> uploader{std::in_place, link, true};
};

constexpr std::size_t frozen_count = 300'000;

// Trains with a frozen tensor that is large enough to share, and with no mirror of its own.
void train_frozen(const fs::path& directory, std::int64_t steps, Options options) {
  std::vector<float> frozen(frozen_count);
  std::ranges::generate(frozen,
                        [engine = std::mt19937(1)]() mutable { return static_cast<float>(engine()); });
  ToyTrainer trainer(directory, std::move(options));
  trainer.manager.track("frozen", state_of(view(frozen)));
  trainer.resume();
  trainer.train_to(steps);
  trainer.manager.close();
}

// What the mirror lists as whole must be so, and a major must be whole in one place at least.
void check_safe(const MirroredRun& run, const Steps& majors) {
  Steps whole;
  for (const fs::path& place : {run.mirror, run.local}) {
    for (const CheckpointInfo& info : Store(place).list(true)) {
      if (info.status == Status::incomplete) continue;
      REQUIRE(!info.copied_in);
      REQUIRE(Store(place).verify(info.id).at(0).status == Status::ok);
      whole.push_back(info.step);
    }
  }
  for (const std::int64_t step : majors) REQUIRE(std::ranges::count(whole, step) > 0);
}

void check_tidy(const fs::path& mirror) {
  int claims = 0;
  for (const auto& [path, text] : files_below(mirror)) {
    CHECK(path.extension() != ".tmp");
    claims += path.filename().native().starts_with("claim-") ? 1 : 0;
  }
  CHECK(claims == 1);
}

enum class Fault : std::uint8_t { fails, fails_after_effect, does_nothing };

// Returns false once the fault comes after the last call.
bool survives(const MirroredRun& prepared, Fault fault, int number) {
  const MirroredRun run;
  copy_tree(prepared.local, run.local);
  copy_tree(prepared.mirror, run.mirror);
  Sender sender(run);
  sender.remote->is_reversed = fault == Fault::fails_after_effect;
  std::string failed;
  const auto is_due = [&](const std::string& what) {
    // Only a transfer is known to report success for a missing file.
    if (fault == Fault::does_nothing && (what.starts_with("list") || what.starts_with("remove")))
      return false;
    if (number-- == 0) failed = what;
    return number == -1;
  };
  sender.remote->before = [&](const std::string& what) {
    if (fault == Fault::fails_after_effect || !is_due(what)) return true;
    return fault == Fault::does_nothing ? false : throw Error(ErrorCode::io, "injected");
  };
  sender.remote->after = [&](const std::string& what) {
    if (fault == Fault::fails_after_effect && is_due(what)) throw Error(ErrorCode::io, "injected");
  };
  try {
    sender.uploader->catch_up(true);
  } catch (const Error& error) {
    INFO(failed << ": " << error.what());
    REQUIRE(error.code() == ErrorCode::io);
  }
  INFO(failed);
  number = -2;
  check_safe(run, {2, 4});
  // Every other time, it is a new start that catches up.
  if (failed.size() % 2 == 0) sender.uploader.reset();
  Sender next(run);
  (sender.uploader ? sender : next).uploader->catch_up(true);
  CHECK(steps_of(Store(run.mirror).list(true)) == Steps{2, 4, 5});
  CHECK(live_steps(run.local) == Steps{5});
  check_all_whole(run.mirror);
  if (fault != Fault::does_nothing) check_tidy(run.mirror);
  return !failed.empty();
}

TEST_CASE_METHOD(MirroredRun, "each call to the mirror fails in turn, and nothing is lost or left",
                 "[slow][exhaustive]") {
  const Retention policy{.keep_last = 1, .major_every = 2};
  train_frozen(local, 1, options(policy));
  go_down();
  train_frozen(local, 5, options(policy, 0));
  come_back();
  Store(mirror).set_policy({.keep_local = 1});
  const Fault fault = GENERATE(Fault::fails, Fault::fails_after_effect, Fault::does_nothing);
  int calls = 0;
  while (survives(*this, fault, calls)) ++calls;
  CHECK(calls > 40);
}

TEST_CASE_METHOD(MirroredRun, "a frozen base is uploaded once, also for majors and after a new machine") {
  const Retention policy{.keep_last = 2, .major_every = 3};
  train_frozen(other, 1, options(policy));
  train_frozen(local, 1, options(policy));
  go_down();
  train_frozen(local, 8, options(policy, 0));
  come_back();
  Sender sender(*this);
  sender.uploader->catch_up(true);
  CHECK(live_steps(mirror) == Steps{3, 6, 7, 8});
  CHECK(sender.remote->bytes_put < frozen_count * sizeof(float) / 10);
  check_all_whole(mirror);
  // Minors share blocks and majors never do, in either place.
  for (const fs::path& place : {local, mirror}) {
    const auto links = [&](const char* step) {
      return fs::hard_link_count(Store(place).find(step).path / "rank-00000-1.data");
    };
    CHECK(links("6") == 1);
    CHECK(links("8") == 2);
  }
}

TEST_CASE("a pin on the mirror either fails or holds, whenever it comes during a deletion", "[slow]") {
  const bool fails_afterwards = GENERATE(false, true);
  for (int number = 0;; ++number) {
    const MirroredRun run;
    train(run.local, 2, run.options());
    Store(run.local).set_policy({.keep_last = 1});
    Store(run.local).prune();
    Sender sender(run);
    std::optional<bool> is_pinned;
    sender.remote->before = [&, calls_left = number](const std::string& what) mutable {
      if (fails_afterwards && is_pinned && what.starts_with("list .mirror"))
        throw Error(ErrorCode::io, "injected");
      if (calls_left-- != 0) return true;
      try {
        is_pinned = Store(run.mirror).pin("1").pinned;
      } catch (const Error&) {
        is_pinned = false;
      }
      return true;
    };
    try {
      sender.uploader->catch_up(true);
    } catch (const Error&) {
      sender.uploader.reset();
      Sender(run).uploader->catch_up(true);
    }
    if (!is_pinned) break;
    INFO(number);
    CHECK(steps_of(Store(run.mirror).list(true)) == (*is_pinned ? Steps{1, 2} : Steps{2}));
    check_all_whole(run.mirror);
  }
}

TEST_CASE("whenever a second trainer claims the mirror, the line there stays one", "[slow][exhaustive]") {
  for (int number = 0;; ++number) {
    MirroredRun run;
    train(run.local, 1, run.options({.keep_last = 2}));
    train(run.local, 3, {.every = 1, .retention = {.keep_last = 2}});
    Sender sender(run);
    std::string newest;
    sender.remote->before = [&, calls_left = number](const std::string&) mutable {
      if (calls_left-- != 0) return true;
      train(run.other, 5, run.options({.keep_last = 2}));
      newest = Store(run.other).find("latest").id;
      return true;
    };
    try {
      sender.uploader->catch_up(true);
    } catch (const Error&) {
      // Ignored: the first trainer may also find its own upload cleared away.
    }
    if (newest.empty()) break;
    INFO(number);
    // A manifest that comes after its data was cleared away shows as damaged.
    std::vector<CheckpointInfo> whole = Store(run.mirror).list();
    std::erase_if(whole, [](const CheckpointInfo& it) { return it.status != Status::ok; });
    CHECK(steps_of(whole) == Steps{4, 5});
    CHECK(Store(run.mirror).find("latest").id == newest);
    CHECK(run.step_on_new_machine() == 5);
  }
}

TEST_CASE_METHOD(MirroredRun,
                 "on a slow link minors are passed over, and neither majors nor the newest starve") {
  ToyTrainer trainer(local, {.every = 1, .retention = {.keep_last = 1, .major_every = 4, .keep_major = 100}});
  trainer.resume();
  trainer.train_to(1);
  trainer.manager.wait();
  Sender sender(*this);
  Steps sent;
  // The trainer makes ten saves during each upload.
  sender.remote->before = [&](const std::string& what) {
    if (!what.starts_with("put") || !what.ends_with(".data")) return true;
    sent.push_back(*step_in_name(what.substr(4, what.find('/') - 4)));
    trainer.train_to(std::min<std::int64_t>(trainer.at.step + 10, 31));
    trainer.manager.wait();
    return true;
  };
  sender.uploader->catch_up(true);
  CHECK(sent == Steps{1, 4, 21, 8, 31, 12, 16, 20, 24, 28});
  CHECK(live_steps(mirror) == Steps{4, 8, 12, 16, 20, 24, 28, 31});
  CHECK(live_steps(local) == live_steps(mirror));
}

TEST_CASE_METHOD(MirroredRun, "an upload that keeps failing holds up neither the others nor the prune") {
  train(local, 1, options({.keep_last = 1, .major_every = 2}));
  train(local, 6, {.every = 1, .retention = {.keep_last = 1, .major_every = 2}});
  Sender sender(*this);
  sender.remote->before = [](const std::string& what) {
    return !what.starts_with("put step-00000002") || !what.ends_with(".data")
               ? true
               : throw Error(ErrorCode::io, "injected");
  };
  CHECK(error_from(ErrorCode::io, [&] { sender.uploader->catch_up(true); }) == "injected");
  CHECK(live_steps(mirror) == Steps{4, 6});
}

TEST_CASE_METHOD(MirroredRun, "a download that fails at any call leaves no folder that looks whole") {
  train_frozen(other, 2, options());
  fs::create_directory(local);
  Sender sender(*this);
  const auto scan = sender.mirror.scan();
  merge_from_mirror(sender.link, *scan, Merge::follow);
  for (const Item& item : scan->catalog().items()) {
    for (int number = 0; !fs::exists(local / item.name()); ++number) {
      sender.remote->before = [calls_left = number](const std::string& what) mutable {
        return what.starts_with("list") || calls_left-- != 0;
      };
      try {
        download(sender.context, sender.mirror, *scan, item, Download::checked);
      } catch (const Error& error) {
        CHECK(error.code() == ErrorCode::io);
        CHECK(!fs::exists(local / item.name()));
      }
    }
  }
  check_all_whole(local);
  CHECK(Store(local).list().at(1).shared_bytes > 0);
  CHECK(!fs::exists(local / ".downloads"));
}

TEST_CASE("a mount that goes away within a call gives no short listing, and is not created again") {
  bool has_gone = true;
  for (int moment = 0; has_gone; ++moment) {
    SimulatedFileSystem disk;
    const std::vector<std::string> names{"a/file", "b/file", "file"};
    disk.moves_between_folders = true;
    create_directories(disk, "/mount");
    for (const std::string& name : names) {
      create_directories(disk, (Path("/run") / name).parent_path());
      replace_file(disk, Path("/run") / name, "text");
    }
    const auto remote = directory_remote(disk, "/mount/mirror");
    has_gone = false;
    int operations = 0;
    disk.hook = [&](const SimulatedFileSystem::Operation&) {
      if (operations++ != moment) return;
      has_gone = true;
      disk.rename("/mount", "/run/absent");
    };
    try {
      remote->put("/run", names);
      remote->copy("a/file", "c/file", false);
      const std::size_t listed = remote->list("").size();
      CHECK(listed == 4);
    } catch (const Error&) {
      CHECK(has_gone);
    }
    disk.hook = nullptr;
    CHECK(disk.status("/mount").has_value() != has_gone);
  }
}

}  // namespace
}  // namespace mirror_faults
