#pragma once

#include <functional>

#include "store/writer.hpp"

// Takes one checkpoint through a bare StoreWriter. `fill` writes its files and enters them in the manifest.
inline void commit(ckpt::internal::StoreWriter& writer, const ckpt::Metadata& metadata,
                   const std::function<void(const ckpt::internal::Path&, ckpt::internal::Manifest&)>& fill) {
  ckpt::internal::Manifest manifest = writer.begin(metadata);
  try {
    fill(writer.catalog().context().directory / manifest.identity.id, manifest);
  } catch (...) {
    writer.give_up(manifest);
    throw;
  }
  writer.commit(manifest);
}
