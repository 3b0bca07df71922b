#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace ckpt {

// The connection between the ranks of one job: a key-value store that all of them can reach. ckpt::torch and
// the Python package implement it over c10d. For another launcher, such as MPI, implement it yourself.
//
// The methods are called from several threads at once, and must not wait for another rank. A value is at most
// 4 MiB long. The store may still hold keys from an earlier start of the job. A method reports failure by
// throwing std::runtime_error.
class Ranks {
 public:
  virtual ~Ranks() = default;

  virtual int rank() const = 0;
  virtual int world_size() const = 0;

  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> get(const std::string& key) = 0;
  virtual void erase(const std::string& key) = 0;

  // Returns how many collective operations the trainer has begun on this rank, if that is known. After an
  // out-of-memory error, the batch-size tuner continues only if all ranks have begun the same number.
  virtual std::int64_t collectives() { return 0; }
};

}  // namespace ckpt
