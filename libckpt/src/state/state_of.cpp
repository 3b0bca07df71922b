#include <map>
#include <memory>
#include <string>
#include <utility>

#include "ckpt/stateful.hpp"
#include "formats/tree/walk.hpp"

namespace ckpt {

using namespace internal;

namespace {

// A tree that holds only tensors, which are restored in place.
class TensorTree final : public Stateful, public internal::ReportsSize {
 public:
  explicit TensorTree(Value tensors) : tensors_(std::move(tensors)) {
    for (const auto& [path, leaf] : leaves_of(tensors_)) {
      if (leaf->get_if<TensorView>()) continue;
      throw Error(ErrorCode::invalid_argument,
                  path + " is " + describe(*leaf) + ", which can't be restored in place; track it by itself");
    }
  }

  Value capture() override { return tensors_; }
  internal::TensorBytes tensor_bytes() override { return internal::sum_tensor_bytes(tensors_); }
  bool holds_weights() const override { return true; }

  void check(const Value& saved, Check& check) override {
    Leaves unmatched = leaves_of(saved);
    for (const auto& [path, leaf] : leaves_of(tensors_)) {
      const auto found = unmatched.find(path);
      if (found == unmatched.end()) {
        if (check.wanted(path)) check.mismatch(path, "is not in the checkpoint");
        continue;
      }
      if (check.wanted(path)) check.tensor(path, *found->second, leaf->as<TensorView>());
      unmatched.erase(found);
    }
    for (const auto& [path, leaf] : unmatched) {
      if (check.wanted(path)) check.mismatch(path, "is only in the checkpoint");
    }
  }

  void restore(const Value& saved, Loader& loader) override {
    Leaves sources = leaves_of(saved);
    for (const auto& [path, leaf] : leaves_of(tensors_)) {
      if (!loader.wanted(path)) continue;
      const auto source = sources.find(path);
      loader.read_into(source->second->as<SavedTensor>(), leaf->as<TensorView>());
      sources.erase(source);
    }
  }

 private:
  // The keys 1 and "1" have the same path, so leaves with the same path are paired in their order.
  struct Leaves : std::multimap<std::string, const Value*> {
    iterator find(const std::string& path) {
      const auto first = lower_bound(path);
      return first != end() && first->first == path ? first : end();
    }
  };

  static Leaves leaves_of(const Value& tree) {
    Leaves leaves;
    for_each_leaf(tree, "", [&](const std::string& path, const Value& leaf) { leaves.emplace(path, &leaf); });
    return leaves;
  }

  Value tensors_;
};

// A tree of any values, which a restore replaces as a whole.
class AnyTree final : public Stateful, public internal::ReportsSize {
 public:
  explicit AnyTree(Value& tree) : tree_(tree) {}
  Value capture() override { return tree_; }
  internal::TensorBytes tensor_bytes() override { return internal::sum_tensor_bytes(tree_); }
  void check(const Value& /*saved*/, Check& /*check*/) override {}
  void restore(const Value& saved, Loader& loader) override { tree_ = loader.load(saved); }

 private:
  Value& tree_;
};

}  // namespace

std::shared_ptr<Stateful> state_of(TensorView tensor) {
  return std::make_shared<TensorTree>(std::move(tensor));
}
std::shared_ptr<Stateful> state_of(Map tensors) { return std::make_shared<TensorTree>(std::move(tensors)); }
std::shared_ptr<Stateful> state_of(Value& tree) { return std::make_shared<AnyTree>(tree); }

}  // namespace ckpt
