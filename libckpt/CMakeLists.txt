file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} src/*/*.cpp)
ckpt_add_library(ckpt_core ${sources})

# Each folder becomes one object file, so that tools/check_layers.py can see which folder links to which.
set_target_properties(ckpt_core PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS sources)
  string(REGEX REPLACE "^src/([^/]+)/.*" "\\1" folder ${source})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
endforeach()

add_library(ckpt::ckpt ALIAS ckpt_core)
target_include_directories(ckpt_core PUBLIC include)
target_include_directories(ckpt_core SYSTEM PRIVATE ${TOMLPP_INCLUDE_DIR})
target_link_libraries(ckpt_core
  PUBLIC ckpt_formats
  PRIVATE ckpt_internals Boost::filesystem Threads::Threads ${CMAKE_DL_LIBS})

# Most folders would spend seconds on these same headers. ccache and clang-tidy can't use GCC's precompiled ones.
if(NOT CMAKE_CXX_COMPILER_LAUNCHER MATCHES ccache AND NOT CMAKE_EXPORT_COMPILE_COMMANDS)
  target_precompile_headers(ckpt_core PRIVATE
    <algorithm> <chrono> <condition_variable> <filesystem> <functional> <future> <map> <ranges> <set> <thread>
    <variant> <fmt/format.h> <fmt/ranges.h> <nlohmann/json.hpp>)
endif()

if(CKPT_TORCH)
  add_subdirectory(torch)
endif()
