#include "pipeline/written.hpp"

#include <string>

#include "formats/tree/layout.hpp"
#include "fs/files.hpp"

namespace ckpt::internal {

void write_index(const Written& written, std::string_view trees, FileSystem& fs, const Path& folder,
                 Manifest& manifest) {
  std::vector<std::string> names;
  for (const FileEntry& file : written.files) {
    names.push_back(file.name);
    manifest.files.push_back(file);
  }
  const std::string index = encode_index(names, written.tensors, trees, written.stale);
  write_file(fs, folder / index_name, index);
  manifest.files.push_back({std::string(index_name), index.size(), checksum_of(bytes_of(index))});
  manifest.index = index_name;
  for (const TensorRecord& tensor : written.tensors)
    manifest.tensor_bytes += byte_size(tensor.dtype, tensor.shape);
  if (written.has_nan) manifest.metadata.finite = false;
}

}  // namespace ckpt::internal
