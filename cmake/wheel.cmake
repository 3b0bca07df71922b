# What a wheel holds besides the Python sources: the extension and the ckpt command.
install(TARGETS ckpt_python LIBRARY DESTINATION ckpt)
# Libraries outside the system's folders, such as a conda environment's, must be found without LD_LIBRARY_PATH.
set_target_properties(ckpt ckpt_python PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

if(NOT CKPT_SELF_CONTAINED)
  install(TARGETS ckpt RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
  return()
endif()

# Older systems lack the C++20 library, so each binary gets a private copy. The extension exports only its entry
# point, so that copy and the one that PyTorch loads never stand in for each other. libgcc stays shared, because
# a process must have only one unwinder.
file(CONFIGURE OUTPUT exports.map CONTENT "{ global: PyInit__core; local: *; };\n")
target_link_options(ckpt_python PRIVATE
  -static-libstdc++ LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map)
target_link_options(ckpt PRIVATE -static-libstdc++ LINKER:--exclude-libs,ALL)

# The command finds the bundled libraries by a relative path, so it lies in the package, and a script starts it.
install(TARGETS ckpt RUNTIME DESTINATION ckpt/_bin)
install(PROGRAMS ${PROJECT_SOURCE_DIR}/tools/release/launcher.py DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME ckpt)
install(DIRECTORY ${CKPT_BUNDLED_LICENSES}/ DESTINATION ${SKBUILD_METADATA_DIR}/licenses/bundled)
