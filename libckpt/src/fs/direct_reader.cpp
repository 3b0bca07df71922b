#include "fs/direct_reader.hpp"

#include <fmt/format.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>

namespace ckpt::internal {

bool is_on_local_disk(const Descriptor& file) {
  struct statfs system{};
  return ::fstatfs(file.number(), &system) == 0 &&
         (system.f_type == EXT4_SUPER_MAGIC || system.f_type == XFS_SUPER_MAGIC);
}

std::unique_ptr<DirectReader> DirectReader::open(const Descriptor& file, std::uint64_t size) {
  // For another user's file, the kernel says that every page is cached.
  struct stat status{};
  if (!is_on_local_disk(file) || ::fstat(file.number(), &status) != 0 ||
      (::geteuid() != status.st_uid && ::geteuid() != 0))
    return nullptr;
  try {
    return std::make_unique<DirectReader>(file, size);
  } catch (const SystemError&) {
    return nullptr;
  }
}

// The file is opened again by its descriptor, because its name may have been deleted by now.
DirectReader::DirectReader(const Descriptor& file, std::uint64_t size)
    : direct_(fmt::format("/proc/self/fd/{}", file.number()), O_RDONLY | O_DIRECT, "open"),
      size_(size),
      mapping_(::mmap(nullptr, size, PROT_NONE, MAP_PRIVATE, file.number(), 0)) {
  if (mapping_ == MAP_FAILED) throw SystemError(errno, "map", "a data file");
}

DirectReader::~DirectReader() { ::munmap(mapping_, size_); }

bool DirectReader::is_cached(std::uint64_t offset) const {
  static const auto page_bytes = static_cast<std::uint64_t>(::sysconf(_SC_PAGESIZE));
  unsigned char flags = 0;
  return offset < size_ &&
         ::mincore(static_cast<std::byte*>(mapping_) + offset / page_bytes * page_bytes, 1, &flags) == 0 &&
         (flags & 1) != 0;
}

std::size_t DirectReader::read(std::uint64_t offset, std::span<std::byte> buffer) const {
  const ssize_t count = ::pread(direct_.number(), buffer.data(), buffer.size(), static_cast<off_t>(offset));
  return static_cast<std::size_t>(std::max<ssize_t>(count, 0));
}

}  // namespace ckpt::internal
