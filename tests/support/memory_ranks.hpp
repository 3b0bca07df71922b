#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "ckpt/ranks.hpp"

// A job whose ranks are threads. Like torchrun's, its store outlives each start.
class MemoryJob {
 public:
  class Rank final : public ckpt::Ranks {
   public:
    Rank(MemoryJob& job, int rank, int size) : job_(job), rank_(rank), size_(size) {}

    int rank() const override { return rank_; }
    int world_size() const override { return size_; }

    void set(const std::string& key, const std::string& value) override {
      if (job_.on_call) job_.on_call(rank_, key);
      const std::scoped_lock guard(job_.mutex_);
      job_.keys[key] = value;
    }

    std::optional<std::string> get(const std::string& key) override {
      if (job_.on_call) job_.on_call(rank_, "");
      const std::scoped_lock guard(job_.mutex_);
      const auto found = job_.keys.find(key);
      return found == job_.keys.end() ? std::nullopt : std::optional(found->second);
    }

    void erase(const std::string& key) override {
      const std::scoped_lock guard(job_.mutex_);
      job_.keys.erase(key);
    }

   private:
    MemoryJob& job_;
    int rank_;
    int size_;
  };

  // Returns each rank's error, or an empty text.
  std::vector<std::string> run(int size, const std::function<void(const std::shared_ptr<Rank>&)>& body) {
    std::vector<std::string> errors(static_cast<std::size_t>(size));
    std::vector<std::jthread> threads;
    threads.reserve(errors.size());
    for (int rank = 0; rank < size; ++rank) {
      threads.emplace_back([&, rank] {
        try {
          body(std::make_shared<Rank>(*this, rank, size));
        } catch (const std::exception& error) {
          errors[static_cast<std::size_t>(rank)] = error.what();
        }
      });
    }
    threads.clear();
    return errors;
  }

  std::function<void(int rank, const std::string& key_that_is_set)> on_call;
  std::map<std::string, std::string> keys;

 private:
  std::mutex mutex_;
};
