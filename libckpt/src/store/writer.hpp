#pragma once

#include <functional>
#include <optional>
#include <set>

#include "store/catalog.hpp"

namespace ckpt::internal {

// The one writer of a store. Not for two threads at once.
class StoreWriter {
 public:
  // Creates the store if need be, takes the writer lock and clears what earlier writers left.
  StoreWriter(const Context& context, const Retention& wanted);
  StoreWriter(const StoreWriter&) = delete;
  StoreWriter& operator=(const StoreWriter&) = delete;
  ~StoreWriter();

  Catalog& catalog() { return *catalog_; }
  const Retention& policy() const { return policy_; }

  // After a resume. Sound checkpoints that follow `item` leave the line with the next commit.
  void continue_from(const Item& item);

  // A save is begin(), then the caller's own durable writes into the new folder, then commit() or give_up().
  // The checkpoint is durable when commit() returns. If begin() or commit() throws, nothing of the save is
  // left, as far as the disk allows. The caller must not rescan or prune in between, because the unfinished
  // folder would look like a dead writer's leftover.
  Manifest begin(const Metadata& metadata);
  void commit(const Manifest& manifest);
  void give_up(const Manifest& manifest);

  // Empty until writer.json has it.
  std::string announced_token() const { return announced_ ? record_.token : ""; }

  // These only warn, and once about each thing: a run must not end because cleaning up failed.
  void prune();
  void reload_policy();

  void mark_finished() { record_.phase = WriterRecord::Phase::finished; }

 private:
  void apply_wanted_policy();
  void announce();
  void clear_leftovers();
  void check_not_superseded();
  void register_writer_and_branch();
  std::string create_folder(std::int64_t step);
  void write_origin(Manifest& manifest);
  void publish(const Manifest& manifest);
  void reload_in_catalog(const std::string& name);
  void discard(const std::string& name);
  void warn_once(const std::string& message);

  const Context& context_;
  Lock lock_;
  WriterRecord record_;
  std::optional<Settings> wanted_;  // until it is in ckpt.toml
  bool announced_ = false;
  bool registered_ = false;  // in state.json's list of writers
  std::optional<Catalog> catalog_;
  Retention policy_;
  std::size_t known_moves_ = 0;
  std::int64_t last_sequence_ = 0;
  std::string parent_;
  std::optional<std::int64_t> branch_from_;
  std::set<std::string> warned_;
};

}  // namespace ckpt::internal
