find_package(Threads REQUIRED)
find_package(Boost 1.74 REQUIRED CONFIG COMPONENTS filesystem)
find_package(CLI11 2.1 REQUIRED)
find_package(ZLIB 1.2.9 REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)

# Distributions differ in whether these three come with CMake packages. Two are used as headers alone.
find_path(ZSTD_INCLUDE_DIR zstd.h REQUIRED)
find_library(ZSTD_LIBRARY zstd REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_path(TOMLPP_INCLUDE_DIR toml++/toml.h REQUIRED)

# The private headers, for the libraries, the command and the tests.
add_library(ckpt_internals INTERFACE)
target_include_directories(ckpt_internals INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/libckpt/src)
target_link_libraries(ckpt_internals INTERFACE fmt::fmt nlohmann_json::nlohmann_json)

if(CKPT_TORCH AND NOT TARGET torch)
  find_package(Torch)
  if(NOT Torch_FOUND)
    message(FATAL_ERROR "LibTorch was not found. Add it to CMAKE_PREFIX_PATH, or pass -DCKPT_TORCH=OFF.")
  endif()
endif()
