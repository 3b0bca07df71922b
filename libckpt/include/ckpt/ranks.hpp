#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace ckpt {

// All that the ranks of one job need to agree: a key-value store that each of them reaches. ckpt::torch and
// the Python package bring one over c10d; with MPI, say, implement it yourself.
//
// Calls come from several threads at once, and must not wait for another rank. A value has at most 4 MiB.
// Keys of an earlier start of the job may still be there. A failure is a std::runtime_error.
class Ranks {
 public:
  virtual ~Ranks() = default;

  virtual int rank() const = 0;
  virtual int world_size() const = 0;

  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> get(const std::string& key) = 0;
  virtual void erase(const std::string& key) = 0;

  // How many collectives the trainer has begun on this rank, if that is known. The tuner goes on after an
  // out-of-memory error only if all ranks have begun as many.
  virtual std::int64_t collectives() { return 0; }
};

}  // namespace ckpt
