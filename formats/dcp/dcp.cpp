#include "formats/dcp/dcp.hpp"

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "formats/dcp/metadata.hpp"
#include "formats/fail.hpp"
#include "formats/pt/pt.hpp"
#include "formats/tree/layout.hpp"

namespace ckpt::internal {
namespace {

struct DataFile {
  std::string name;
  Source source;
};
using DataFileList = std::shared_ptr<const std::vector<DataFile>>;

// Parses the archive at `extent`, and checks its CRCs.
ForeignFile open_extent(const DataFile& file, const DcpExtent& extent) {
  const Source source = part_of(file.source, extent.offset, extent.size);
  if (!is_pt(source->text(0, std::min<std::uint64_t>(source->size(), 32)))) {
    if (file.source->size() > 8 && file.source->text(8, 1) == "{")
      fail(ErrorCode::unsupported, "it was saved with serialization_format=SAFETENSORS, which can't be read");
    fail(ErrorCode::damaged, "there is no archive of torch.save at byte {}", extent.offset);
  }
  ForeignFile parsed = parse_pt(source);
  for (const auto& check : std::exchange(parsed.checks, {})) check([](std::uint64_t) {});
  parsed.checked_bytes = 0;
  return parsed;
}

// The bytes of a whole tensor in row-major order, read from its shards on demand.
class JoinedTensor final : public ByteSource {
 public:
  JoinedTensor(std::string name, DcpTensor tensor, DataFileList files)
      : name_(std::move(name)), tensor_(std::move(tensor)), files_(std::move(files)) {}

  std::uint64_t size() const override { return byte_size(tensor_.dtype, tensor_.shape); }

 private:
  const StoredTensor& open_shard(std::size_t position) {
    if (const auto found = opened_.find(position); found != opened_.end()) return found->second;
    const DcpShard& shard = tensor_.shards[position];
    const DataFile& file = files_->at(shard.extent.file);
    return opened_[position] = with_context(fmt::format("{} in {}", name_, file.name), [&] {
             const ForeignFile parsed = open_extent(file, shard.extent);
             const auto* saved = parsed.root.get_if<SavedTensor>();
             if (!saved)
               fail(ErrorCode::unsupported, "a shard is {}, not a plain tensor", describe(parsed.root));
             if (saved->dtype != tensor_.dtype || saved->shape != shard.shape)
               fail(ErrorCode::damaged, "a shard is {}, which does not match {}", describe(*saved),
                    dcp_metadata_name);
             return parsed.tensor(*saved);
           });
  }

  // Copies `part` of a shard to its place in `packed`, which holds `box`.
  void copy_part(std::size_t position, const Box& part, const Box& box, std::byte* packed, Bytes& buffer) {
    StoredTensor source = open_shard(position);
    source.strides = strides_of({.shape = source.shape, .strides = source.strides});
    source.shape = part.shape;
    for (std::size_t d = 0; d < part.shape.size(); ++d)
      source.offset += (part.offset[d] - tensor_.shards[position].offset[d]) * source.strides[d];
    const TensorView target = part_of({.data = packed,
                                       .dtype = tensor_.dtype,
                                       .shape = box.shape,
                                       .shard = Shard{tensor_.shape, box.offset}},
                                      part);
    auto* const first = static_cast<std::byte*>(target.data);
    const std::size_t bytes = byte_size(tensor_.dtype, part.shape);
    if (is_row_major(target)) return source.read(0, {first, bytes});
    buffer.resize(bytes);
    source.read(0, buffer);
    scatter({part.shape, target.strides, strides_of({.shape = part.shape})}, size_of(tensor_.dtype), first,
            buffer.data());
  }

  void read_within(std::uint64_t offset, std::span<std::byte> packed) override {
    const auto elements = [&](std::uint64_t bytes) {
      return static_cast<std::int64_t>(bytes / size_of(tensor_.dtype));
    };
    std::byte* next = packed.data();
    Bytes buffer;
    const auto fill = [&](const Box& box) {
      for (std::size_t position = 0; position < tensor_.shards.size(); ++position) {
        if (const auto part = intersection(box, tensor_.shards[position]))
          copy_part(position, *part, box, next, buffer);
      }
      next += byte_size(tensor_.dtype, box.shape);
    };
    for_each_box({Shape(tensor_.shape.size(), 0), tensor_.shape}, elements(offset),
                 elements(offset + packed.size()), fill);
    // A checkpoint may have millions of shards, and most tensors are read only once.
    if (offset + packed.size() == size()) opened_.clear();
  }

  std::string name_;
  DcpTensor tensor_;
  DataFileList files_;
  std::map<std::size_t, StoredTensor> opened_;
};

// Collects leaves by their paths, and makes nested maps and lists of them.
class NestedState {
 public:
  void add(std::span<const Key> path, Value leaf) {
    if (leaf_ || (path.empty() && !children_.empty()) ||
        (!path.empty() && !order_.empty() && path[0].index() != order_[0].index()))
      fail(ErrorCode::damaged, "two values have the same place");
    if (path.empty()) {
      leaf_ = std::move(leaf);
      return;
    }
    std::unique_ptr<NestedState>& child = children_[path[0]];
    if (!child) {
      child = std::make_unique<NestedState>();
      order_.push_back(path[0]);
    }
    child->add(path.subspan(1), std::move(leaf));
  }

  // An empty dict is not saved, so a list may have gaps. As in PyTorch, they hold None.
  Value build(std::int64_t& gaps_left) && {
    if (leaf_) return std::move(*leaf_);
    if (order_.empty() || std::holds_alternative<std::string>(order_[0])) {
      Map map;
      for (const Key& key : order_) map.set(key, std::move(*children_.at(key)).build(gaps_left));
      return map;
    }
    List list;
    for (const auto& [key, child] : children_) {
      const std::int64_t position = std::get<std::int64_t>(key);
      if (position < 0 || position - std::ssize(list) > gaps_left)
        fail(ErrorCode::damaged, "a list has the position {}", position);
      gaps_left -= position - std::ssize(list);
      list.resize(static_cast<std::size_t>(position));
      list.push_back(std::move(*child).build(gaps_left));
    }
    return list;
  }

 private:
  std::optional<Value> leaf_;
  std::map<Key, std::unique_ptr<NestedState>> children_;
  std::vector<Key> order_;
};

// Throws unless every file is long enough. No two extents may share bytes, which bounds the work of a reader.
DataFileList open_data_files(const DcpMetadata& metadata, const OpenNamed& open) {
  std::vector<DataFile> files;
  std::vector<std::uint64_t> room;
  room.reserve(metadata.files.size());
  for (const std::string& name : metadata.files)
    room.push_back(files.emplace_back(DataFile{name, open(name)}).source->size());
  const auto claim = [&](const DcpExtent& extent) {
    with_context(files[extent.file].name, [&] {
      files[extent.file].source->require(extent.offset, extent.size);
      if (extent.size > room[extent.file])
        fail(ErrorCode::damaged, "its values claim more bytes than it has");
    });
    room[extent.file] -= extent.size;
  };
  for (const DcpItem& item : metadata.items) {
    if (!item.tensor) {
      claim(item.extent);
      continue;
    }
    for (const DcpShard& shard : item.tensor->shards) claim(shard.extent);
  }
  return std::make_shared<const std::vector<DataFile>>(std::move(files));
}

}  // namespace

ForeignFile parse_dcp(const OpenNamed& open) {
  const Source index = open(dcp_metadata_name);
  DcpMetadata metadata = with_context(dcp_metadata_name, [&] { return parse_dcp_metadata(index); });
  const DataFileList files = open_data_files(metadata, open);
  ForeignFile whole;
  whole.format = dcp_format;
  whole.is_checked_by_reading = true;
  NestedState tree;
  for (DcpItem& item : metadata.items) {
    Value leaf;
    if (item.tensor) {
      StoredTensor stored{.storage = {}, .dtype = item.tensor->dtype, .shape = item.tensor->shape};
      stored.storage = std::make_shared<JoinedTensor>(item.name, std::move(*item.tensor), files);
      leaf = whole.add(std::move(stored));
    } else {
      const DataFile& file = files->at(item.extent.file);
      leaf = whole.absorb(with_context(fmt::format("{} in {}", item.name, file.name),
                                       [&] { return open_extent(file, item.extent); }));
    }
    with_context(item.name, [&] { tree.add(item.path, std::move(leaf)); });
  }
  std::int64_t gaps_left = 100'000;
  whole.root = std::move(tree).build(gaps_left);
  // Each rank may have saved an object of the same unknown class.
  std::ranges::sort(whole.warnings);
  whole.warnings.erase(std::ranges::unique(whole.warnings).begin(), whole.warnings.end());
  return whole;
}

}  // namespace ckpt::internal
