#pragma once

#include <concepts>
#include <functional>
#include <istream>
#include <locale>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "ckpt/device.hpp"
#include "ckpt/value.hpp"

namespace ckpt {

// Collects the mismatches between a checkpoint and the live state, for Stateful::check(). A key is a dotted
// path within one Stateful, and the empty key means all of it.
class Check {
 public:
  virtual ~Check() = default;

  // Returns false if ResumeOptions::only or ResumeOptions::skip leaves this key out.
  virtual bool wanted(const std::string& key) = 0;

  virtual void mismatch(const std::string& key, const std::string& what) = 0;

  // Reports a mismatch unless `saved` is a tensor that can be read into `live`.
  virtual void tensor(const std::string& key, const Value& saved, const TensorView& live) = 0;
};

// Reads a checkpoint's tensors, for Stateful::restore().
class Loader {
 public:
  virtual ~Loader() = default;

  virtual bool wanted(const std::string& key) = 0;
  virtual void warn(const std::string& message) = 0;

  // read_into() only queues a read. All queued reads run in parallel, either in wait() or after the last
  // restore() has returned.
  virtual void read_into(const SavedTensor& saved, TensorView target) = 0;
  virtual void wait() = 0;

  // Returns a copy of `saved` with its tensors read into new host memory.
  virtual Value load(const Value& saved) = 0;

  // Returns ResumeOptions::keep_new_options.
  virtual bool keeps_new_options() const { return false; }
};

// A part of the trainer's state that can be saved and restored, such as a model or an optimizer. Implement it
// for a type that no state_of() overload takes. Every call comes from the thread that called the Manager.
class Stateful {
 public:
  virtual ~Stateful() = default;

  // Returns the state as a tree, with views of the live tensors. It should not copy any tensor.
  virtual Value capture() = 0;

  // Returns the devices that hold the tensors. The default calls capture(), so override it if capture() is
  // slow or can't be called at any time.
  virtual Devices devices();

  // Reports to `check` whatever keeps `saved` from being restored, and must change nothing. The tensors in
  // `saved` are SavedTensor nodes. An Error that it throws counts as a mismatch.
  virtual void check(const Value& saved, Check& check) = 0;

  // Restores the state from `saved`, once every check has passed. It must replace all of the state, because
  // it is called again with an older checkpoint if this one turns out to be damaged.
  virtual void restore(const Value& saved, Loader& loader) = 0;

  // Returns whether this state holds weights. ResumeOptions::init_from restores only those that do.
  virtual bool holds_weights() const { return false; }

  // Manager::run_micro_batches() calls this before a step. It returns a function that undoes a failed forward
  // and backward pass, and that function may be called more than once.
  virtual std::function<void()> mark() { return {}; }

  // With Options::overlap, this is called after capture(). It returns a function that gives the key of a
  // steady tensor that has changed since, if it can tell. That function must keep the tensors' memory alive.
  virtual std::function<std::optional<std::string>()> watch() { return {}; }

  // Returns the Runtime of this state's framework, which the Manager uses unless Options::runtime is set.
  virtual std::shared_ptr<Runtime> runtime() { return nullptr; }
};

// Tracks one tensor or a tree of tensors, which are restored in place. Their memory must outlive the Manager.
std::shared_ptr<Stateful> state_of(TensorView tensor);
std::shared_ptr<Stateful> state_of(Map tensors);

// Tracks any tree. A restore replaces the tree, and puts its tensors in new host memory.
std::shared_ptr<Stateful> state_of(Value& tree);

namespace internal {

// Marks libckpt's own states, whose function from watch() may be called on any thread.
class ThreadSafeWatch {};

struct TensorBytes {
  std::uint64_t replicated = 0;  // Every rank holds these, and each writes its share.
  std::uint64_t own = 0;
};

// Counts tied tensors once.
TensorBytes sum_tensor_bytes(const Value& tree);

// libckpt's own states can tell at any time about how much a save would copy.
class ReportsSize {
 public:
  virtual ~ReportsSize() = default;
  virtual TensorBytes tensor_bytes() = 0;
};

template <typename T>
struct Plain;

template <typename T>
  requires std::is_arithmetic_v<T> && (sizeof(T) <= 8)
struct Plain<T> {
  using Stored = std::conditional_t<std::same_as<T, bool>, bool,
                                    std::conditional_t<std::integral<T>, std::int64_t, double>>;
  static Value encode(T number) { return static_cast<Stored>(number); }
  static T decode(const Value& saved) {
    if (std::floating_point<T> && saved.get_if<std::int64_t>())
      return static_cast<T>(saved.as<std::int64_t>());
    const auto number = static_cast<T>(saved.as<Stored>());
    if (std::integral<T> && static_cast<Stored>(number) != saved.as<Stored>()) {
      throw Error(ErrorCode::mismatch, describe(saved) + " does not fit this variable");
    }
    return number;
  }
};

template <>
struct Plain<std::string> {
  static Value encode(const std::string& text) { return text; }
  static std::string decode(const Value& saved) { return saved.as<std::string>(); }
};

template <typename T>
concept PlainValue = requires(const Value& saved) { Plain<T>::decode(saved); };

template <PlainValue T>
struct Plain<std::vector<T>> {
  static Value encode(const std::vector<T>& items) {
    List list;
    for (const auto& item : items) list.push_back(Plain<T>::encode(item));
    return list;
  }
  static std::vector<T> decode(const Value& saved) {
    const Value list = unpacked(saved);
    std::vector<T> items;
    for (const Value& item : list.as<List>()) items.push_back(Plain<T>::decode(item));
    return items;
  }
};

// The engines and distributions of <random> keep their state as text.
template <typename T>
  requires requires(T random, std::stringstream text) {
    typename T::result_type;
    text << random;
    text >> random;
  }
struct Plain<T> {
  static Value encode(const T& random) {
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text << random;
    return text.str();
  }
  static T decode(const Value& saved) {
    std::istringstream text(saved.as<std::string>());
    text.imbue(std::locale::classic());
    T random;  // NOLINT(bugprone-random-generator-seed): overwritten below
    if (!(text >> random) || !(text >> std::ws).eof()) {
      throw Error(ErrorCode::mismatch, "it is the state of another kind of generator");
    }
    return random;
  }
};

template <PlainValue T>
class PlainState final : public Stateful {
 public:
  explicit PlainState(T& variable) : variable_(variable) {}
  Value capture() override { return Plain<T>::encode(variable_); }
  void check(const Value& saved, Check& /*check*/) override { Plain<T>::decode(saved); }
  void restore(const Value& saved, Loader& /*loader*/) override { variable_ = Plain<T>::decode(saved); }
  std::function<void()> mark() override {
    return [this, before = variable_] { variable_ = before; };
  }

 private:
  T& variable_;
};

}  // namespace internal

// Tracks a variable of the trainer: a number, a bool, a string, an engine or distribution of <random>, or a
// vector of these. The variable must outlive the Manager's last call.
template <internal::PlainValue T>
std::shared_ptr<Stateful> state_of(T& variable) {
  return std::make_shared<internal::PlainState<T>>(variable);
}

}  // namespace ckpt
