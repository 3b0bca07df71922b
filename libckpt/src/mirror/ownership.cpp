#include "mirror/ownership.hpp"

#include <algorithm>

#include "base/names.hpp"
#include "formats/fail.hpp"
#include "formats/native/limits.hpp"
#include "mirror/arrivals.hpp"
#include "mirror/parts.hpp"
#include "retention/policy_text.hpp"
#include "store/locks.hpp"
#include "store/membership.hpp"

namespace ckpt::internal {
namespace {

std::optional<std::string> valid_policy_text(const Context& local) {
  try {
    auto text = read_file(*local.fs, local.directory / policy_name, limits::json_bytes);
    if (text.value_or("").empty()) return std::nullopt;
    parse_policy(text.value_or(""));
    return text;
  } catch (const Error&) {
    return std::nullopt;
  }
}

// A state.json that was put back from a backup must not reach the mirror. Its trainer writes it again.
void check_not_older(const StoreState& local, const MirrorScan& scan) {
  const StoreState& sent = scan.owner_state();
  const auto last_start = [](const StoreState& it) {
    return it.writers.empty() ? 0 : it.writers.rbegin()->first;
  };
  if (local.store == sent.store && local.moves.size() >= sent.moves.size() &&
      last_start(local) >= last_start(sent))
    return;
  fail(ErrorCode::damaged, "nothing is uploaded, because the local {} is older than the one in the mirror {}",
       state_name, scan.context().directory.native());
}

}  // namespace

Ownership::Ownership(const Link& link) : link_(link), directory_token_(directory_token(link.local)) {}

bool Ownership::has_last_claim(const MirrorScan& scan) const {
  if (!link_.is_recorded) return scan.owner().find(directory_token_) != std::string::npos;
  const std::optional<MirrorRecord> record = link_.record();
  return record && !record->is_copy && !scan.owner().empty() && record->claim == scan.owner();
}

std::shared_ptr<MirrorScan> Ownership::claim(const MirrorScan& scan, Merge how) {
  // The generation also rises past a claim that has vanished, as under a mount that was absent for a while.
  const std::string last = std::max({scan.owner(), owner_, link_.record().value_or(MirrorRecord{}).claim});
  owner_ = next_owner(last, directory_token_ + random_hex());
  {
    const Lock lock = lock_store(link_.local);
    link_.update_record([&](MirrorRecord& record) {
      record.sends = true;
      record.claim = owner_;
    });
  }
  bool has_policy = false;
  Texts texts = outdated_state(scan, Catalog(link_.local), has_policy);
  std::erase_if(texts, [](const auto& it) { return !it.first.starts_with(records_folder_name); });
  link_.mirror.put_texts(texts);
  std::shared_ptr<MirrorScan> claimed = link_.mirror.scan();
  check(claimed->files().listing);
  // Another owner has written since the merge, and this claim would hide what it wrote.
  const auto is_unmerged = [&](const std::string& it) {
    return !scan.files().has(it) && !texts.contains(it);
  };
  if (std::ranges::any_of(claim_names(claimed->files().listing), is_unmerged)) {
    link_.mirror.remote().remove({texts.begin()->first});
    owner_.clear();
    fail(ErrorCode::busy,
         "another trainer has written to the mirror {} at the same moment; check that only one job uses it",
         link_.mirror.address().text);
  }
  if (claimed->owner() != owner_)
    fail(ErrorCode::io, "the mirror {} does not list a file that was just written to it",
         link_.mirror.address().text);
  const Lock lock = lock_store(link_.local);
  link_.update_record([&](MirrorRecord& record) {
    note_owner(record, *claimed);
    // The last owner may have delivered one more before it saw this claim.
    if (how == Merge::follow) note_all_arrivals(record, Catalog(link_.local), *claimed);
  });
  return claimed;
}

void Ownership::check(const Listing& listing) const {
  if (owner_.empty() || newest_owner(listing) <= owner_) return;
  throw Refusal(ErrorCode::busy,
                fmt::format("another trainer has taken over the mirror {}", link_.mirror.address().text));
}

Texts Ownership::outdated_state(const MirrorScan& scan, const Catalog& local, bool& has_policy) const {
  StoreState state = local.state();
  state.damage = scan.catalog().state().damage;  // Damage belongs to a copy, and not to the run.
  const std::optional<std::string> policy = valid_policy_text(link_.local);
  has_policy = policy.has_value();
  const Claim claim{link_.local.host.name, encode_state(state), policy.value_or(scan.claim().policy)};
  Texts texts;
  if (scan.owner() != owner_ || !scan.has_whole_claim() || claim.state != scan.claim().state ||
      claim.policy != scan.claim().policy)
    texts[next_claim_name(scan.files().listing, owner_)] = encode_claim(claim);
  for (const auto& [name, text] :
       {std::pair(std::string(state_name), claim.state), {std::string(policy_name), claim.policy}}) {
    const std::string* there = scan.files().text(name);
    if (!text.empty() && (!there || *there != text)) texts[name] = text;
  }
  return texts;
}

Texts Ownership::outdated_metrics(const MirrorScan& scan, const Catalog& both) const {
  const Context& local = link_.local;
  const Texts waiting = waiting_metrics(local);
  Texts texts;
  for (const Item& item : both.items()) {
    const std::string name = MirrorFiles::name_in(item.name(), metrics_name);
    const auto late = waiting.find(item.name());
    if (!item.ours || (!item.entry.has_recorded_metrics && late == waiting.end())) continue;
    if (!scan.whole(item.name(), *item.entry.identity())) continue;
    const Metrics there = metrics_in(scan.files(), item.name());
    Metrics merged = metrics_in(late == waiting.end() ? std::nullopt : std::optional(late->second));
    merged.merge(metrics_in(read_file(*local.fs, local.directory / name, limits::json_bytes)));
    merged.merge(Metrics(there));
    if (encode_metrics(merged) != encode_metrics(there)) {
      texts[name] = encode_metrics(merged);
    } else if (late != waiting.end()) {
      note_metrics_sent(local, late->first, late->second);
    }
  }
  return texts;
}

Ownership::Reconciled Ownership::reconcile() {
  constexpr int attempts = 10;
  for (int attempt = 1; attempt <= attempts; ++attempt) {
    Reconciled now{link_.mirror.scan()};
    check(now.scan->files().listing);
    if (owner_.empty() || now.scan->owner() != owner_) {
      merge_from_mirror(link_, *now.scan, Merge::stay);
      now.scan = claim(*now.scan, Merge::stay);
    }
    const MirrorScan& scan = *now.scan;
    merge_changes(link_, scan);
    {
      const Catalog local(link_.local);
      check_not_older(local.state(), scan);
      const Lock lock = lock_store(link_.local);
      link_.update_record([&](MirrorRecord& record) {
        note_owner(record, scan);
        note_arrivals(record, local, scan);
      });
    }
    now.both = std::make_unique<BothPlaces>(link_.local, link_.mirror,
                                            with_uncommitted_parts(link_.local, scan.files()));
    check_not_older(now.both->catalog.state(), scan);
    Texts texts = outdated_state(scan, now.both->catalog, now.has_policy);
    texts.merge(outdated_metrics(scan, now.both->catalog));
    if (texts.empty()) return now;
    link_.mirror.put_texts(texts);
  }
  fail(ErrorCode::io, "the mirror {} still shows old files after new ones were written to it",
       link_.mirror.address().text);
}

}  // namespace ckpt::internal
