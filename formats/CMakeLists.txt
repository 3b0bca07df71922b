ckpt_add_library(ckpt_formats
  dcp/dcp.cpp
  dcp/metadata.cpp
  foreign/byte_source.cpp
  foreign/foreign_file.cpp
  foreign/loose_json.cpp
  foreign/recognize.cpp
  llmc/llmc.cpp
  native/chunk_codec.cpp
  native/hash.cpp
  native/index.cpp
  native/manifest.cpp
  native/planes.cpp
  native/sealed_json.cpp
  native/sliced_code.cpp
  native/sliced_kernels.cpp
  native/tree_codec.cpp
  native/window.cpp
  native/wire.cpp
  pt/pickle.cpp
  pt/plain_types.cpp
  pt/pt_reader.cpp
  pt/pt_writer.cpp
  pt/python_values.cpp
  pt/state_dicts.cpp
  pt/torch_values.cpp
  pt/unpickle.cpp
  pt/zip_reader.cpp
  pt/zip_writer.cpp
  safetensors/safetensors.cpp
  simd.cpp
  text/escape.cpp
  text/time.cpp
  text/units.cpp
  tree/box.cpp
  tree/cast.cpp
  tree/dtype.cpp
  tree/layout.cpp
  tree/numbers.cpp
  tree/tagged.cpp
  tree/value.cpp
  tree/walk.cpp)
target_include_directories(ckpt_formats PUBLIC include PRIVATE ${XXHASH_INCLUDE_DIR} ${ZSTD_INCLUDE_DIR})
target_link_libraries(ckpt_formats PRIVATE ckpt_internals ${ZSTD_LIBRARY} ZLIB::ZLIB)

# These loops touch every byte of a checkpoint, and need the vectorizer in every build type.
set_source_files_properties(native/hash.cpp native/planes.cpp native/sliced_kernels.cpp tree/numbers.cpp
  PROPERTIES COMPILE_OPTIONS -O3)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_sources(ckpt_formats PRIVATE native/hash_avx2.cpp native/planes_x86.cpp native/sliced_kernels_x86.cpp)
  target_compile_definitions(ckpt_formats PRIVATE CKPT_HAS_AVX2_HASH)
  set_source_files_properties(native/hash_avx2.cpp PROPERTIES COMPILE_OPTIONS "-O3;-mavx2")
  set_source_files_properties(native/planes_x86.cpp native/sliced_kernels_x86.cpp PROPERTIES COMPILE_OPTIONS -O3)
endif()
