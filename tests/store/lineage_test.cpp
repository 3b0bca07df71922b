#include <random>

#include "support/toy_trainer.hpp"

TEST_CASE("after a rollback from 5000 to 200, a save at 300 is kept and resumed from") {
  const TempDir temp;
  const Options options{.every = 100, .retention = {.keep_last = 2, .major_every = 200}};
  train(temp.path, 5000, options);
  Store store(temp.path);
  const std::size_t folders = store.list(true).size();
  CHECK(store.rollback("200").abandoned.size() == folders - 1);
  CHECK(resumed_step(temp.path) == 200);
  train(temp.path, 300, options);
  store.prune();
  CHECK(live_steps(temp.path) == Steps{200, 300});
  CHECK(store.list(true).size() == folders + 1);
  CHECK(resumed_step(temp.path) == 300);

  SECTION("undo brings that branch back and takes the newer one off") {
    const RollbackReport report = store.undo_rollback();
    CHECK(steps_of(report.abandoned) == Steps{300});
    CHECK(resumed_step(temp.path) == 5000);
    error_from(ErrorCode::invalid_state, [&] { store.undo_rollback(); });
    store.rollback("step-00000300");
    CHECK(live_steps(temp.path) == Steps{200, 300});
  }
  SECTION("undo is refused once the branch is gone") {
    store.prune({.overrides = {.keep_abandoned_for = std::chrono::seconds(0)}});
    CHECK_THAT(error_from(ErrorCode::not_found, [&] { store.undo_rollback(); }), ContainsSubstring("gone"));
    CHECK(steps_of(store.list(true)) == Steps{200, 300});
  }
}

TEST_CASE("a rollback verifies its target, and a dry run changes nothing") {
  const TempDir temp;
  train(temp.path, 3, {.every = 1});
  damage_data(temp / "step-00000002");
  const auto before = contents_of(temp.path);
  Store store(temp.path);
  CHECK_THAT(error_from(ErrorCode::damaged, [&] { store.rollback("2"); }),
             ContainsSubstring("model.weights"));
  CHECK(steps_of(store.rollback("1", true).abandoned) == Steps{2, 3});
  CHECK(contents_of(temp.path) == before);
}

TEST_CASE("any mix of saves, rollbacks and undos gives the line of a plain parent tree", "[exhaustive]") {
  for (unsigned seed = 0; seed < 10; ++seed) {
    const TempDir temp;
    std::mt19937 random(seed);
    std::map<std::string, std::string> parents;
    std::vector<std::string> undo_stack;
    std::string head;
    for (int round = 0; round < 25; ++round) {
      CAPTURE(seed, round);
      const auto choice = round == 0 ? 0 : random() % 4;
      if (choice < 2) {
        train(temp.path, head.empty() ? 1 : Store(temp.path).find(head).step + 1, {});
        const std::string id = Store(temp.path).find("latest").id;
        REQUIRE(parents.emplace(id, std::exchange(head, id)).second);
      } else if (choice == 2) {
        const std::string target =
            std::next(parents.begin(), static_cast<int>(random() % parents.size()))->first;
        Store(temp.path).rollback(target);
        if (target != head) undo_stack.push_back(std::exchange(head, target));
      } else if (!undo_stack.empty()) {
        Store(temp.path).undo_rollback();
        head = undo_stack.back();
        undo_stack.pop_back();
      }
      std::vector<std::string> expected, actual;
      for (std::string id = head; !id.empty(); id = parents[id]) expected.insert(expected.begin(), id);
      for (const CheckpointInfo& info : Store(temp.path).list()) actual.push_back(info.id);
      REQUIRE(actual == expected);
    }
  }
}

TEST_CASE("refs are taken as people type them") {
  const TempDir temp;
  train(temp.path, 200, {.every = 100});
  Store store(temp.path);
  store.record("100", {{"loss", 0.0}});
  for (const std::string& ref :
       std::vector<std::string>{"100", "000100", " 100 ", "step-00000100", "step-00000100/", "Step-100",
                                "BEST", temp / "step-00000100/"}) {
    CHECK(store.find(ref).id == "step-00000100");
  }
  CHECK(store.find("LATEST").step == 200);
  CHECK(Store(temp / "step-00000100/rank-00000.data").find("latest").step == 100);
  CHECK_THAT(error_from(ErrorCode::not_found, [&] { store.find("120"); }),
             ContainsSubstring("nearest is at step 100"));
  for (const char* ref : {"", "newest", "-100", "../step-00000100", "1e2"})
    error_from(ErrorCode::not_found, [&] { store.find(ref); });
}
