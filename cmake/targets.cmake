if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# CMake's default of -O3 only lengthens the build. The few files that gain from it ask for it, and the
# benchmarks are measured with -O2.
if(CMAKE_CXX_FLAGS_RELEASE STREQUAL "-O3 -DNDEBUG")
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
endif()
set(CMAKE_CXX_EXTENSIONS OFF)

if(CKPT_SANITIZE)
  add_compile_options(-fsanitize=${CKPT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${CKPT_SANITIZE})
endif()

function(ckpt_set_defaults target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_compile_options(${target} PRIVATE -Wall -Wextra $<$<BOOL:${CKPT_WERROR}>:-Werror>)
  # GCC reports these falsely inside std::variant, std::string and std::vector when it optimizes.
  target_compile_options(${target} PRIVATE
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-restrict -Wno-free-nonheap-object>)
  target_compile_options(${target} PRIVATE
    $<$<AND:$<CXX_COMPILER_ID:GNU>,$<VERSION_LESS:$<CXX_COMPILER_VERSION>,13>>:-Wno-array-bounds>)
endfunction()

function(ckpt_add_library target)
  add_library(${target} STATIC ${ARGN})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  # Most of a small file's compile time goes to the headers that all of them include.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)
  ckpt_set_defaults(${target})
endfunction()

function(ckpt_add_program target)
  add_executable(${target} ${ARGN})
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  ckpt_set_defaults(${target})
endfunction()

# PyTorch's wheels export a copy of std::filesystem::remove_all that crashes. The real one must be found first.
function(ckpt_prefer_system_libstdcxx target)
  target_link_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:LINKER:--no-as-needed,-lstdc++>)
endfunction()
