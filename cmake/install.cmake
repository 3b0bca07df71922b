include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Installed, the core is one shared library, so that its users need none of its dependencies' headers.
add_library(ckpt_shared SHARED $<TARGET_OBJECTS:ckpt_core> $<TARGET_OBJECTS:ckpt_formats>)
target_compile_features(ckpt_shared PUBLIC cxx_std_20)
target_link_libraries(ckpt_shared PRIVATE
  Boost::filesystem ${ckpt_fmt} Threads::Threads ZLIB::ZLIB ${ZSTD_LIBRARY} ${CMAKE_DL_LIBS})
# LibTorch brings its own fmt and JSON, which must not stand in for ours.
target_link_options(ckpt_shared PRIVATE LINKER:-Bsymbolic-functions)

set(bundle ${CMAKE_INSTALL_LIBDIR}/ckpt)
file(RELATIVE_PATH bundle_from_bin /${CMAKE_INSTALL_BINDIR} /${bundle})
set_target_properties(ckpt_shared PROPERTIES
  OUTPUT_NAME ckpt EXPORT_NAME ckpt VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} INSTALL_RPATH $ORIGIN/ckpt)
set_target_properties(ckpt PROPERTIES INSTALL_RPATH $ORIGIN/${bundle_from_bin})
set_target_properties(ckpt ckpt_shared PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS ckpt_shared EXPORT ckpt-targets RUNTIME_DEPENDENCY_SET libraries INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS ckpt RUNTIME_DEPENDENCY_SET libraries)

# What is not the system's own, such as a conda environment's libraries, comes along.
install(RUNTIME_DEPENDENCY_SET libraries DESTINATION ${bundle}
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread)\\.so" POST_EXCLUDE_REGEXES "^/lib" "^/usr/lib")

# The search paths still name where those came from.
install(CODE "
  set(root \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}\")
  file(RPATH_SET FILE \"\${root}/${CMAKE_INSTALL_BINDIR}/ckpt\" NEW_RPATH \"\\\$ORIGIN/${bundle_from_bin}\")
  file(RPATH_SET FILE \"\${root}/${CMAKE_INSTALL_LIBDIR}/libckpt.so.${PROJECT_VERSION}\" NEW_RPATH \"\\\$ORIGIN/ckpt\")")

install(DIRECTORY formats/include/ libckpt/include/ libckpt/torch/include/ TYPE INCLUDE)
install(DIRECTORY libckpt/torch/src/ DESTINATION ${CMAKE_INSTALL_DATADIR}/ckpt/torch)
install(DIRECTORY docs TYPE DOC)
install(FILES LICENSE README.md TYPE DOC)
if(CKPT_SELF_CONTAINED)
  install(DIRECTORY ${CKPT_BUNDLED_LICENSES}/ DESTINATION ${CMAKE_INSTALL_DOCDIR}/licenses)
endif()

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/ckpt)
set(ADAPTER_DIR ${CMAKE_INSTALL_DATADIR}/ckpt/torch)
configure_package_config_file(cmake/ckpt-config.cmake.in package/ckpt-config.cmake INSTALL_DESTINATION ${package} PATH_VARS ADAPTER_DIR)
write_basic_package_version_file(package/ckpt-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package})
install(EXPORT ckpt-targets NAMESPACE ckpt:: DESTINATION ${package})

# ckpt_install_output(DESTINATION ARGUMENT...): what ckpt prints for those arguments.
function(ckpt_install_output destination)
  get_filename_component(folder ${destination} DIRECTORY)
  install(CODE "
    set(root \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}\")
    file(MAKE_DIRECTORY \"\${root}/${folder}\")
    execute_process(COMMAND \"$<TARGET_FILE:ckpt>\" ${ARGV1} ${ARGV2} OUTPUT_FILE \"\${root}/${destination}\" COMMAND_ERROR_IS_FATAL ANY)")
endfunction()

if(NOT CMAKE_CROSSCOMPILING)
  ckpt_install_output(${CMAKE_INSTALL_MANDIR}/man1/ckpt.1 --man "")
  ckpt_install_output(${CMAKE_INSTALL_DATADIR}/bash-completion/completions/ckpt completion bash)
  ckpt_install_output(${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d/ckpt.fish completion fish)
endif()

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME libckpt-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
include(CPack)
