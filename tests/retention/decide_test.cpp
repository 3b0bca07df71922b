#include "retention/decide.hpp"

#include <cmath>
#include <random>
#include <set>

#include "support/toy_trainer.hpp"

using namespace std::chrono_literals;

namespace {

const Timestamp start = Timestamp{} + std::chrono::years(50);

// One letter for each checkpoint, at steps 1, 2, ... an hour apart and of 10 bytes each:
// m minor, M major, e emergency, d damaged, n not finite, p pinned, a abandoned, ! taken during an alarm.
std::vector<Candidate> history(std::string_view letters,
                               const std::vector<std::optional<double>>& scores = {}) {
  std::vector<Candidate> all;
  for (const char letter : letters) {
    const std::int64_t step = std::ssize(all) + 1;
    Candidate it{.step = step,
                 .timestamp = start + step * 1h,
                 .bytes = 10,
                 .sound = letter != 'd',
                 .good = letter != 'd' && letter != 'n',
                 .alarm = letter == '!',
                 .pinned = letter == 'p'};
    if (letter == 'M' || letter == 'e') it.kind = letter == 'M' ? Kind::major : Kind::emergency;
    if (letter == 'a') it.abandoned_at = start + 24h;
    if (all.size() < scores.size()) it.score = scores[all.size()];
    all.push_back(it);
  }
  return all;
}

// Returns one letter for each checkpoint: K if it is kept, and . if it is deleted.
std::string kept(const std::vector<Candidate>& all, const Retention& policy, Timestamp now = start + 48h) {
  std::string marks;
  for (const Reason reason : decide(all, policy, now).reasons) marks += keeps(reason) ? 'K' : '.';
  return marks;
}

}  // namespace

TEST_CASE("a step that was saved twice takes one slot of keep_last and of keep_major") {
  std::vector<Candidate> all = history("mmmmmm");
  all[2].step = all[3].step = 3;
  all[4].step = all[5].step = 4;
  CHECK(kept(all, {.keep_last = 1}) == ".....K");
  CHECK(kept(all, {.keep_last = 2}) == "...KKK");
  CHECK(kept(all, {.keep_last = 3}) == ".K.KKK");
  all[3].is_resume_point = false;
  CHECK(kept(all, {.keep_last = 2}) == "..K.KK");
  CHECK(kept(all, {.major_every = 1, .keep_major = 2}) == "..K.KK");
}

TEST_CASE("retention follows its table") {
  const auto [letters, policy, expected] = GENERATE(table<const char*, Retention, const char*>({
      {"meeedddam", {}, "KKKKKKKKK"},
      {"meeedddam", {.keep_last = 0}, "KKKKKKKKK"},
      {"mmmmm", {.keep_last = 2}, "...KK"},
      {"mmmmm", {.major_every = 2}, "KKKKK"},
      {"mmmmmm", {.keep_last = 3, .major_every = 5}, "...KKK"},
      {"mmmmmmm", {.keep_last = 1, .major_every = 3}, "..K..KK"},
      {"MmMmMmm", {.keep_last = 1, .keep_major = 2}, "..K.K.K"},
      {"MmMmMmm", {.keep_major = 1}, ".K.KKKK"},
      {"mmeeeeem", {.keep_last = 2}, ".K...KKK"},
      {"meeem", {.keep_last = 1, .keep_emergency = 0}, "....K"},
      {"mee", {.keep_last = 1, .keep_emergency = 0}, "K.K"},
      {"mmmdd", {.keep_last = 2}, ".KKKK"},
      {"dddmm", {.keep_last = 1}, ".KK.K"},
      {"mmnnn", {.keep_last = 2}, ".K.KK"},
      {"pmmm", {.keep_last = 1}, "K..K"},
      {"mme!!!", {.keep_last = 1}, ".KK..K"},
      {"mme!!m", {.keep_last = 1}, "..K..K"},
      {"mmmmmm", {.keep_within = 2h}, "...KKK"},
      {"mmaam", {.keep_last = 2}, ".KKKK"},
      {"mmaam", {.keep_last = 2, .keep_abandoned_for = 23h}, ".K..K"},
      {"dada", {.keep_abandoned_for = 0s}, "K.KK"},
      {"mMeamem", {.max_bytes = 60}, "KKK.KKK"},
      {"mMeamem", {.max_bytes = 40}, "KK..K.K"},
      {"mMeamem", {.max_bytes = 30}, ".K..K.K"},
      {"pMeamem", {.max_bytes = 1}, "KK....K"},
  }));
  CAPTURE(letters);
  CHECK(kept(history(letters), policy) == expected);
}

TEST_CASE("the best stay, with the newest two that await a score, and NaN never ranks") {
  const Retention policy{.keep_last = 1, .keep_best = 2};
  CHECK(kept(history("mmmmm", {3, 1, 4, 2, 5}), policy) == ".K.KK");
  CHECK(kept(history("mmmmm", {3, 1, 4, 2, 0}),
             {.keep_last = 1, .keep_best = 2, .best_mode = BestMode::max}) == "K.K.K");
  CHECK(kept(history("mmndam", {NAN, 3, 0, 0, 0, 5}),
             {.keep_last = 1, .keep_best = 1, .keep_abandoned_for = 0s}) == ".K.K.K");
  CHECK(kept(history("mmmmmm", {1, 2}), policy) == "KK..KK");
  CHECK(kept(history("mmm", {1, 2, 3}), {.keep_best = 1, .max_bytes = 1}) == "K.K");
  CHECK(decide(history("mmm"), policy, start).metric_missing);
  CHECK(decide(history("MMm"), {.max_bytes = 12}, start).bytes_over_budget == 18);
}

TEST_CASE("keep_within counts from the newest checkpoint that is not in the future") {
  std::vector<Candidate> all = history("mmmmm");
  CHECK(kept(all, {.keep_within = 1h}, start + std::chrono::years(3)) == "...KK");
  all[4].timestamp += std::chrono::years(20);
  CHECK(kept(all, {.keep_within = 1h}) == "..KKK");
}

TEST_CASE("whatever the policy, the newest good one stays and a second prune deletes nothing") {
  std::mt19937 random(7);
  const auto sometimes = [&] {
    return random() % 2 ? std::optional<std::int64_t>(random() % 4) : std::nullopt;
  };
  for (int round = 0; round < 3000; ++round) {
    std::string letters(random() % 12, ' ');
    std::vector<std::optional<double>> scores;
    for (char& letter : letters) {
      letter = "mmmMednpa!"[random() % 10];
      scores.emplace_back(sometimes());
    }
    const Retention policy{sometimes(), sometimes(),
                           sometimes(), sometimes(),
                           sometimes(), {},
                           {},          1h * sometimes().value_or(0),
                           {},          20 * sometimes().value_or(0)};
    const std::vector<Candidate> all = history(letters, scores);
    const std::string marks = kept(all, policy);
    CAPTURE(round, letters, marks);
    if (const auto newest = letters.find_last_of("mMep!"); newest != std::string::npos)
      REQUIRE(marks[newest] == 'K');
    std::vector<Candidate> left;
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (marks[i] == 'K') left.push_back(all[i]);
      REQUIRE((marks[i] == 'K' || letters[i] != 'p'));
    }
    REQUIRE(kept(left, policy) == std::string(left.size(), 'K'));
  }
}

TEST_CASE("for saves on the grid, the survivors are llm.c's", "[exhaustive][slow]") {
  for (const std::int64_t every : {1, 3, 20}) {
    for (const std::int64_t keep : {0, 1, 2, 3, 5}) {
      for (const std::int64_t major : {0, 1, 2, 5, 7}) {
        CAPTURE(every, keep, major);
        const TempDir temp;
        ToyTrainer trainer(temp.path,
                           {.every = every, .retention = {.keep_last = keep, .major_every = major * every}});
        std::set<std::int64_t> expected;
        for (std::int64_t step = every; step <= 12 * every; step += every) {
          trainer.train_to(step);
          trainer.manager.wait();
          expected.insert(step);
          const std::int64_t old = step - keep * every;
          if (keep > 0 && old > 0 && (major == 0 || old % (major * every) != 0)) expected.erase(old);
          REQUIRE(live_steps(temp.path) == Steps(expected.begin(), expected.end()));
        }
      }
    }
  }
}
