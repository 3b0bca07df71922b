#include "fs/file_pool.hpp"

#include <utility>

#include "formats/fail.hpp"

namespace ckpt::internal {

class FilePool::PooledSource final : public ByteSource {
 public:
  PooledSource(FilePool pool, Path path)
      : pool_(std::move(pool)), path_(std::move(path)), size_(file().size()) {}
  std::uint64_t size() const override { return size_; }

 private:
  ByteSource& file() {
    constexpr std::size_t most_open = 128;
    std::map<Path, Source>& open = *pool_.open_;
    if (const auto found = open.find(path_); found != open.end()) return *found->second;
    if (open.size() == most_open) open.clear();
    return *open.emplace(path_, open_source(*pool_.fs_, path_)).first->second;
  }

  void read_within(std::uint64_t offset, std::span<std::byte> buffer) override {
    ByteSource& current = file();
    if (current.size() != size_) fail(ErrorCode::damaged, "it was changed while it was read");
    current.read(offset, buffer);
  }

  FilePool pool_;
  Path path_;
  std::uint64_t size_;
};

Source FilePool::open(const Path& path) const { return std::make_shared<PooledSource>(*this, path); }

}  // namespace ckpt::internal
