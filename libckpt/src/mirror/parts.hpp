#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "mirror/mirror.hpp"

// When a job's hosts share no disk, each writes its ranks' data files into .parts/ID in its own directory.
// Rank 0 adds the index and a manifest there. That manifest commits nothing until it is uploaded, which
// happens once all files are in the mirror. The files then stay for a while as a cache.
namespace ckpt::internal {

Path parts_folder(const Context& context, const std::string& id);

// The origin shows later which run and which start the files are from.
void begin_parts(const Context& context, const std::string& id, const std::string& origin);

// Rank 0 calls this once every rank's files are durable.
void finish_parts(const Context& context, const Manifest& manifest);

// These three apply to rank 0's directory. The first returns the saves that wait for their commit, by id. The
// other two drop a save from that list: it is now in the mirror, or the policy no longer keeps it.
std::map<std::string, Manifest> uncommitted_parts(const Context& context);
void note_parts_committed(const Context& context, const std::string& id);
void pass_over_parts(const Context& context, const std::string& id);

// Returns `files` as they will be once the parts that mirror.json lists have been committed.
MirrorFiles with_uncommitted_parts(const Context& context, MirrorFiles files);

// Rank 0 decides for all hosts which folders of .parts are no longer needed.
struct PartsToKeep {
  std::string store{};
  std::string writer{};             // This start's folders go unless they are kept.
  std::int64_t last_committed = 0;  // Those of other starts go only up to this sequence number.
  std::vector<std::string> ids{};
};
PartsToKeep parts_to_keep(const Context& context, const Mirror& mirror);
void remove_other_parts(const Context& context, const PartsToKeep& keep);

// Metrics for a checkpoint that has no folder here wait in .parts too. Returns false if the live line has no
// such checkpoint at that step.
bool record_elsewhere(const Catalog& local, std::int64_t step, const Metrics& metrics);
Texts waiting_metrics(const Context& context);  // By id.
void note_metrics_sent(const Context& context, const std::string& id, const std::string& text);

// Both return no metrics if the text is missing or damaged.
Metrics metrics_in(const std::optional<std::string>& text);
Metrics metrics_in(const MirrorFiles& files, const std::string& id);

}  // namespace ckpt::internal
