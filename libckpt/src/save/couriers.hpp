#pragma once

#include <atomic>
#include <map>
#include <thread>
#include <vector>

#include "mirror/upload.hpp"
#include "ranks/team.hpp"

// When a job's hosts share no disk, one rank in each directory other than rank 0's is its courier: it uploads
// the files there that rank 0 asks for.
namespace ckpt::internal {

// Rank 0's side. Only one thread may use it at a time.
class Couriers final : public OtherHosts {
 public:
  Couriers(const Team& team, const std::vector<int>& ranks);

  std::set<std::string> find(const std::string& id, const std::vector<FileEntry>& files,
                             const Tick& tick) override;
  void start_sending(const std::string& id, const std::vector<DataFile>& files) override;
  void wait(const Tick& tick) override;

 private:
  void ask(int rank, const Value& request);
  Value answer_of(int rank, const Tick& tick) const;

  const Team& team_;
  std::map<int, std::int64_t> requests_;  // How many each courier has had.
  std::map<std::string, int> holders_;    // By file, from the last find().
  std::vector<int> sending_;
};

// A courier's side. Its thread answers for as long as it lives.
class Courier {
 public:
  Courier(const Link& link, const Team& team) : link_(link), team_(team), thread_([this] { run(); }) {}
  Courier(const Courier&) = delete;
  Courier& operator=(const Courier&) = delete;
  ~Courier();

 private:
  void run();
  Value answer(const Map& request) const;

  const Link& link_;
  const Team& team_;
  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;  // Declared last, so that it starts when all else is there.
};

}  // namespace ckpt::internal
