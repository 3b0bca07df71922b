#include "pipeline/append_file.hpp"

#include "base/parallel.hpp"
#include "support/simulated_store.hpp"

TEST_CASE("what many threads append is where they were told, or all of them hear of the error") {
  const bool frugal = GENERATE(false, true);
  const TempDir temp;
  const auto record = [](std::size_t job) {
    return std::string(job * 7919 % (1 << 20) + 1, static_cast<char>(job));
  };
  std::vector<std::uint64_t> offsets(130);
  const auto write = [&](FileSystem& disk, const fs::path& path) {
    HostBuffer ring;
    AppendFile file(disk, path, ring, frugal ? 0 : 24 << 20, frugal);
    parallel_for(offsets.size(), 9,
                 [&](std::size_t job, std::size_t) { offsets[job] = file.append(bytes_of(record(job))); });
    return file.finish();
  };
  const std::uint64_t size = write(real_file_system(), temp / "file");
  const std::string content = read_text(temp / "file");
  CHECK(content.size() == size);
  for (std::size_t job = 0; job < offsets.size(); ++job)
    CHECK(content.compare(offsets[job], record(job).size(), record(job)) == 0);

  SimulatedFileSystem disk;
  disk.hook = [writes = 0](const auto& it) mutable {
    if (it.name == "write" && ++writes == 2) throw SystemError(ENOSPC, "write", it.path);
  };
  error_from(ErrorCode::no_space, [&] { write(disk, "/file"); });
}
