file(GLOB sources CONFIGURE_DEPENDS src/*/*.cpp)
ckpt_add_library(ckpt_core ${sources})
add_library(ckpt::ckpt ALIAS ckpt_core)
target_include_directories(ckpt_core PUBLIC include)
target_include_directories(ckpt_core SYSTEM PRIVATE ${TOMLPP_INCLUDE_DIR})
target_link_libraries(ckpt_core
  PUBLIC ckpt_formats
  PRIVATE ckpt_internals Boost::filesystem Threads::Threads ${CMAKE_DL_LIBS})

if(CKPT_TORCH)
  add_subdirectory(torch)
endif()
