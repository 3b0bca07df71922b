ckpt_add_library(ckpt_formats
  native/chunk_codec.cpp
  native/hash.cpp
  native/index.cpp
  native/manifest.cpp
  native/planes.cpp
  native/sealed_json.cpp
  native/tree_codec.cpp
  native/wire.cpp
  text/escape.cpp
  text/time.cpp
  text/units.cpp
  tree/dtype.cpp
  tree/layout.cpp
  tree/numbers.cpp
  tree/value.cpp
  tree/walk.cpp)
target_include_directories(ckpt_formats PUBLIC include PRIVATE ${XXHASH_INCLUDE_DIR} ${ZSTD_INCLUDE_DIR})
target_link_libraries(ckpt_formats PRIVATE ckpt_internals ${ZSTD_LIBRARY})

# These loops touch every byte of a checkpoint, and need the vectorizer in every build type.
set_source_files_properties(native/hash.cpp native/planes.cpp tree/numbers.cpp PROPERTIES COMPILE_OPTIONS -O3)
