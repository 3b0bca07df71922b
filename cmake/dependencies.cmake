include(CheckCXXSourceCompiles)
include(CheckLanguage)
include(${CMAKE_CURRENT_LIST_DIR}/missing_packages.cmake)

# Sets RESULT to MAJOR.MINOR, from the macros PREFIX_MAJOR and PREFIX_MINOR in the files that match PATTERN.
function(ckpt_read_version result pattern prefix)
  file(GLOB headers ${pattern})
  foreach(header IN LISTS headers)
    file(STRINGS ${header} lines REGEX "^#define +${prefix}_(MAJOR|MINOR) ")
    if(lines MATCHES "_MAJOR +([0-9]+).*_MINOR +([0-9]+)")
      set(${result} ${CMAKE_MATCH_1}.${CMAKE_MATCH_2} PARENT_SCOPE)
    endif()
  endforeach()
endfunction()

# Sets ckpt_has_cxx20. Compilers accept -std=c++20 long before they have these parts of it.
function(ckpt_check_cxx20)
  set(CMAKE_CXX_STANDARD 20)
  set(CMAKE_REQUIRED_QUIET ON)
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  if(NOT ckpt_has_cxx20)
    unset(ckpt_has_cxx20 CACHE)
  endif()
  check_cxx_source_compiles([[
    #include <latch>
    #include <ranges>
    #include <stop_token>
    #include <vector>
    int last(const std::vector<int>& all) { return *(all | std::views::reverse).begin(); }
  ]] ckpt_has_cxx20)
endfunction()

set(has_compiler ON)
if(NOT CMAKE_CXX_COMPILER)
  check_language(CXX)
  set(has_compiler ${CMAKE_CXX_COMPILER})
  # The check drops the arguments that CXX may hold, so enable_language has to look again.
  unset(CMAKE_CXX_COMPILER CACHE)
  unset(CMAKE_CXX_COMPILER)
endif()

set(compiler "a C++20 compiler, such as GCC 12 or later")
set(other_problems "")
if(has_compiler)
  enable_language(CXX)
  ckpt_check_cxx20()
  string(APPEND compiler " (found ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION})")

  # A conda environment's compiler needs that environment's libraries, even where the system has them too.
  cmake_path(GET CMAKE_CXX_COMPILER PARENT_PATH compiler_folder)
  cmake_path(GET compiler_folder PARENT_PATH compiler_prefix)
  if(IS_DIRECTORY ${compiler_prefix}/conda-meta)
    list(PREPEND CMAKE_SYSTEM_PREFIX_PATH ${compiler_prefix})
  endif()

  find_package(Boost 1.74 QUIET CONFIG COMPONENTS filesystem)
  find_package(CLI11 2.1 QUIET)
  find_package(ZLIB 1.2.9 QUIET)
  find_package(fmt 9 QUIET)
  find_package(nlohmann_json 3.11 QUIET)

  # Distributions differ in whether these three come with CMake packages. Two are used as headers alone.
  find_path(ZSTD_INCLUDE_DIR zstd.h)
  find_library(ZSTD_LIBRARY zstd)
  find_path(XXHASH_INCLUDE_DIR xxhash.h)
  find_path(TOMLPP_INCLUDE_DIR toml++/toml.h)
  ckpt_read_version(zstd_version ${ZSTD_INCLUDE_DIR}/zstd.h ZSTD_VERSION)
  ckpt_read_version(xxhash_version ${XXHASH_INCLUDE_DIR}/xxhash.h XXH_VERSION)
  ckpt_read_version(tomlpp_version ${TOMLPP_INCLUDE_DIR}/toml++/*version.h* TOML_LIB)
  if(ZSTD_INCLUDE_DIR AND ZSTD_LIBRARY)
    set(has_zstd ON)
  endif()

  if(CKPT_TORCH AND NOT TARGET torch)
    find_package(Torch QUIET)
    if(NOT Torch_FOUND)
      list(APPEND other_problems "LibTorch was not found. Add it to CMAKE_PREFIX_PATH, or pass -DCKPT_TORCH=OFF.")
    endif()
  endif()
else()
  list(APPEND other_problems "CMake can't look for libraries without a compiler, so you may have some of these already.")
endif()

ckpt_require("${compiler}" ckpt_has_cxx20 APT g++ DNF gcc-c++ CONDA gxx)
ckpt_require(Boost.Filesystem Boost_FOUND MINIMUM 1.74 VERSION ${Boost_CONSIDERED_VERSIONS}
  APT libboost-filesystem-dev DNF boost-devel CONDA libboost-devel)
ckpt_require(CLI11 CLI11_FOUND MINIMUM 2.1 VERSION ${CLI11_CONSIDERED_VERSIONS}
  APT libcli11-dev DNF cli11-devel CONDA cli11)
ckpt_require(fmt fmt_FOUND MINIMUM 9 VERSION ${fmt_CONSIDERED_VERSIONS}
  APT libfmt-dev DNF fmt-devel CONDA fmt)
ckpt_require(toml++ TOMLPP_INCLUDE_DIR MINIMUM 3 VERSION ${tomlpp_version}
  APT libtomlplusplus-dev DNF tomlplusplus-devel CONDA tomlplusplus)
ckpt_require(xxHash XXHASH_INCLUDE_DIR MINIMUM 0.8 VERSION ${xxhash_version}
  APT libxxhash-dev DNF xxhash-devel CONDA xxhash)
ckpt_require(zstd has_zstd MINIMUM 1.4 VERSION ${zstd_version}
  APT libzstd-dev DNF libzstd-devel CONDA zstd)
ckpt_require(nlohmann/json nlohmann_json_FOUND MINIMUM 3.11 VERSION ${nlohmann_json_CONSIDERED_VERSIONS}
  APT nlohmann-json3-dev DNF json-devel CONDA nlohmann_json)
ckpt_require(zlib ZLIB_FOUND MINIMUM 1.2.9 VERSION ${ZLIB_VERSION_STRING}
  APT zlib1g-dev DNF zlib-devel CONDA zlib)
if(CKPT_PYTHON)
  if(has_compiler)
    find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
  endif()
  # A conda environment's Python always has its headers.
  ckpt_require("the headers of Python" Python_FOUND MINIMUM 3.11 APT python3-dev DNF python3-devel)
endif()
ckpt_report_missing_packages(${other_problems})

find_package(Threads REQUIRED)

# conda-forge's fmt library needs a newer C++ library than many machines have.
set(ckpt_fmt fmt::fmt)
if(CKPT_SELF_CONTAINED)
  set(ckpt_fmt fmt::fmt-header-only)
endif()

# The private headers, for the libraries, the command and the tests.
add_library(ckpt_internals INTERFACE)
target_include_directories(ckpt_internals INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/libckpt/src)
target_link_libraries(ckpt_internals INTERFACE ${ckpt_fmt} nlohmann_json::nlohmann_json)
