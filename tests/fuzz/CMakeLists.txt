# Each starts from the fixtures, and keeps what it finds in the build folder.
set(CKPT_FUZZ_RUNS 20000 CACHE STRING "How many inputs ctest gives each fuzzer")
ckpt_add_program(ckpt-fuzz parsers_fuzzer.cpp foreign_fuzzer.cpp)
target_link_libraries(ckpt-fuzz PRIVATE ckpt::ckpt ckpt_internals)
target_link_options(ckpt-fuzz PRIVATE -fsanitize=fuzzer)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
foreach(parser index chunk manifest state policy text file pickle json names dcp)
  file(CREATE_LINK ckpt-fuzz ${PROJECT_BINARY_DIR}/bin/fuzz-${parser} SYMBOLIC)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${parser})
  add_test(NAME fuzz-${parser} COMMAND ${PROJECT_BINARY_DIR}/bin/fuzz-${parser} -runs=${CKPT_FUZZ_RUNS} -seed=1
    -max_total_time=10 -print_funcs=0 -timeout=10 -malloc_limit_mb=64 -verbosity=0 -print_final_stats=1 ${parser} ${PROJECT_SOURCE_DIR}/tests/fixtures)
endforeach()
