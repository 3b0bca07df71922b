#pragma once

#include "manager/tracked.hpp"
#include "pipeline/tensor_reader.hpp"
#include "store/context.hpp"

namespace ckpt::internal {

// This rank's tracked state, in a file for as long as this lives. A copy in memory would take the room that
// is being measured.
class SetAside {
 public:
  SetAside(const Context& context, Tracked& tracked, std::size_t workers);

  void put_back();

 private:
  const Context& context_;
  Tracked& tracked_;
  std::shared_ptr<void> removal_;
  std::optional<TensorReader> reader_;
};

}  // namespace ckpt::internal
