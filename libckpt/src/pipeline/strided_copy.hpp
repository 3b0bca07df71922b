#pragma once

#include <vector>

#include "formats/tree/box.hpp"
#include "pipeline/host_buffer.hpp"
#include "pipeline/transfer.hpp"

// Copies tensors that are not row-major. A framework would pack such a tensor on the device, which takes
// device memory. Here its memory is moved as it is, and packed on the host.
namespace ckpt::internal {

void copy_strided_on_host(const Slice& slice, Direction direction);

// The copy is complete when this returns.
void copy_strided_on_device(const Slice& slice, Direction direction, HostBuffer& bounce);

// Whether the tensor's chunks can pass through a buffer without moving more than its own bytes.
bool streams_well(const TensorView& view);

// Splits a tensor into boxes of at most `max_bytes`, each as compact in memory as it can be.
std::vector<Box> compact_boxes(const TensorView& view, std::uint64_t max_bytes);

// For a strided device tensor that is larger than a buffer, returns boxes that each fit one. Returns none for
// any other tensor.
std::vector<Box> boxes_to_stream(const TensorView& view);

}  // namespace ckpt::internal
