# Each starts from the fixture's files, and keeps what it finds in the build folder.
set(CKPT_FUZZ_RUNS 20000 CACHE STRING "How many inputs ctest gives each fuzzer")
foreach(parser index chunk manifest state policy text)
  ckpt_add_program(fuzz-${parser} parsers_fuzzer.cpp)
  target_compile_definitions(fuzz-${parser} PRIVATE FUZZ_TARGET="${parser}")
  target_link_libraries(fuzz-${parser} PRIVATE ckpt::ckpt ckpt_internals)
  target_link_options(fuzz-${parser} PRIVATE -fsanitize=fuzzer)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${parser})
  add_test(NAME fuzz-${parser} COMMAND fuzz-${parser} -runs=${CKPT_FUZZ_RUNS} -seed=1 -timeout=10
    -malloc_limit_mb=64 -verbosity=0 -print_final_stats=1 ${parser} ${PROJECT_SOURCE_DIR}/tests/fixtures/store_v1)
endforeach()
