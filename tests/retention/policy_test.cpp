#include "retention/policy_text.hpp"
#include "support/toy_trainer.hpp"

using namespace std::chrono_literals;

TEST_CASE("ckpt.toml is read as editors save it") {
  const Retention expected{.keep_last = 3, .keep_within = 90min, .max_bytes = 500ULL << 30};
  for (const char* text :
       {"keep_last = 3\nkeep_within = \"90m\"\nmax_bytes = \"500G\"\n",
        "\xEF\xBB\xBF# é\r\nkeep_last=3 # why\r\n\r\n\tkeep_within = '1h30m'\r\nmax_bytes = 536_870_912_000",
        "keep-last = \"3\"\nkeep_within = \"1.5 hours\"\n\"max_bytes\" = \"500 gib\"\n"}) {
    CHECK(parse_policy(text) == expected);
  }
}

TEST_CASE("a bad ckpt.toml names its line, and nothing is deleted") {
  const TempDir temp;
  train(temp.path, 3, {.every = 1});
  for (const char* line :
       {"keep_lst = 2", "keep_best = -1", "keep_best = 2.5", "keep_best = true", "max_bytes = 500G",
        "keep_within = 90", "best_mode = \"low\"", "[retention]", "keep-last = 2", "keep_last = 2", "a.b = 1",
        "\uFEE0 = 1", "keep_best = 1'\u01BB'", "keep_best = 1='\u01BB'"}) {
    CAPTURE(line);
    write_text(temp / "ckpt.toml", std::string("keep_last = 1\r\n\r\n") + line + "\r\n");
    CHECK_THAT(error_from(ErrorCode::invalid_argument, [&] { Store(temp.path).prune(); }),
               ContainsSubstring("ckpt.toml: line 3"));
  }
  CHECK(live_steps(temp.path) == Steps{1, 2, 3});
}

TEST_CASE("changing the policy keeps comments and line ends") {
  const std::string text =
      "\xEF\xBB\xBF# ours\r\nbest_metric = 'é'  # why\r\nkeep_last = 3\r\nkeep_within = \"90m\"";
  CHECK(rewrite_policy(text, {.major_every = 5, .best_metric = "a\"b", .keep_within = 90min}) ==
        "\xEF\xBB\xBF# ours\r\nbest_metric = \"a\\\"b\"  # why\r\nkeep_within = \"90m\"\r\nmajor_every = "
        "5\r\n");
}

TEST_CASE("for each setting, whoever changed it last wins") {
  const TempDir temp;
  const auto start = [&](const Retention& in_code) {
    ToyTrainer trainer(temp.path, {.retention = in_code});
    trainer.train_to(trainer.resume() + 1);
    trainer.manager.close();
    return trainer.warnings.text();
  };
  CHECK(start({.keep_last = 3, .major_every = 100}).empty());
  Store store(temp.path);
  store.set_policy({.keep_last = 5, .keep_best = 1});
  CHECK_THAT(start({.keep_last = 3, .major_every = 50}),
             ContainsSubstring("keep_last is 5 in ckpt.toml and 3") &&
                 ContainsSubstring("major_every was 100 in ckpt.toml and is now 50"));
  CHECK(store.policy() == Retention{.keep_last = 5, .major_every = 50, .keep_best = 1});
  start({.keep_last = 4});
  CHECK(store.policy() == Retention{.keep_last = 4, .keep_best = 1});
  store.set_policy({}, {"keep-last"});
  start({.keep_last = 4});
  CHECK(store.policy() == Retention{.keep_best = 1});
}

TEST_CASE("a policy that an operator changes holds for a running trainer") {
  const TempDir temp;
  ToyTrainer trainer(temp.path, {.every = 2, .retention = {.keep_last = 1}, .async = false});
  trainer.train_to(4);
  write_text(temp / "ckpt.toml", "keep_last = 2\nmajor_every = 7\n");
  trainer.train_to(12);
  CHECK(live_steps(temp.path) == Steps{7, 10, 12});

  write_text(temp / "ckpt.toml", "keep_last = \n");
  trainer.train_to(16);
  CHECK(live_steps(temp.path) == Steps{7, 10, 12, 14, 16});
  CHECK_THAT(trainer.warnings.text(), ContainsSubstring("nothing is pruned") && ContainsSubstring("line 1"));
}

TEST_CASE("a trainer that can't resume a run changes neither its policy nor its standing") {
  const TempDir temp;
  ToyTrainer(temp.path, {.every = 1, .retention = {.keep_last = 10}}).train_to(2);
  ToyTrainer stranger(temp.path, {.retention = {.keep_last = 1}}, 7);
  error_from(ErrorCode::mismatch, [&] { stranger.resume(); });
  stranger.manager.close();
  CHECK(Store(temp.path).policy().keep_last == 10);
  CHECK_FALSE(Store(temp.path).status().finished);
}

TEST_CASE("a ckpt.toml that was there before the first trainer holds") {
  const TempDir temp;
  write_text(temp / "ckpt.toml", "keep_last = 50\n");
  train(temp.path, 1, {.retention = {.keep_last = 1, .major_every = 9}});
  CHECK(Store(temp.path).policy() == Retention{.keep_last = 50, .major_every = 9});
}
