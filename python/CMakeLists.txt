execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(ckpt_python STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN ckpt
  native/bridge.cpp
  native/health.cpp
  native/hooks.cpp
  native/manager.cpp
  native/module.cpp
  native/options.cpp
  native/single_saves.cpp
  native/store.cpp
  native/tree.cpp
  native/viewer.cpp)
ckpt_set_defaults(ckpt_python)
set_target_properties(ckpt_python PROPERTIES OUTPUT_NAME _core UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/ckpt)
target_compile_definitions(ckpt_python PRIVATE CKPT_VERSION="${PROJECT_VERSION}")
target_link_libraries(ckpt_python PRIVATE ckpt::ckpt ckpt_internals)
# PyTorch brings its own fmt and JSON; neither side may bind to the other's.
target_link_options(ckpt_python PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  include(${PROJECT_SOURCE_DIR}/cmake/wheel.cmake)
else()
  # With links to the sources beside the extension, this folder can go on PYTHONPATH.
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ckpt/*.py)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH package)
    file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${package})
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${CMAKE_CURRENT_BINARY_DIR}/${source} SYMBOLIC)
  endforeach()

  # Remove the links to sources that have been moved or deleted. The folder of a deleted subpackage goes too,
  # because Python would still import it as a namespace package.
  file(GLOB_RECURSE links RELATIVE ${CMAKE_CURRENT_BINARY_DIR} ${CMAKE_CURRENT_BINARY_DIR}/ckpt/*.py)
  list(REMOVE_ITEM links ${sources})
  foreach(link IN LISTS links)
    cmake_path(GET link PARENT_PATH package)
    if("${package}/__init__.py" IN_LIST sources)
      file(REMOVE ${CMAKE_CURRENT_BINARY_DIR}/${link})
    else()
      file(REMOVE_RECURSE ${CMAKE_CURRENT_BINARY_DIR}/${package})
    endif()
  endforeach()
endif()
