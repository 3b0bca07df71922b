find_package(Catch2 3.3 REQUIRED)
include(Catch)
find_path(NVML_INCLUDE_DIR nvml.h REQUIRED
  PATH_SUFFIXES ../targets/x86_64-linux/include ../targets/sbsa-linux/include HINTS ${CUDA_TOOLKIT_ROOT_DIR}/include)

add_library(nvml_stand_in SHARED support/nvml_stand_in.cpp)
ckpt_set_defaults(nvml_stand_in)
set_target_properties(nvml_stand_in PROPERTIES
  OUTPUT_NAME nvidia-ml SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/nvml)
target_include_directories(nvml_stand_in SYSTEM PUBLIC ${NVML_INCLUDE_DIR})
target_link_libraries(nvml_stand_in PRIVATE nlohmann_json::nlohmann_json)
# Loaded at the start, it is what dlopen finds, also on a machine that has the real one.
target_link_options(nvml_stand_in INTERFACE LINKER:--no-as-needed)
target_compile_definitions(nvml_stand_in INTERFACE STAND_IN_NVML_DIR="$<TARGET_FILE_DIR:nvml_stand_in>")

# Unity builds, since the headers of Catch2 and LibTorch take longer to compile than the tests.
function(ckpt_add_tests target batch_size)
  ckpt_add_program(${target} ${ARGN})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE ${batch_size})
  target_compile_options(${target} PRIVATE -Wno-deprecated-declarations)
  if(NOT CKPT_SANITIZE)
    target_compile_options(${target} PRIVATE -O1)
  endif()
  target_include_directories(${target} PRIVATE .)
  target_compile_definitions(${target} PRIVATE TEST_SOURCE_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
  target_link_libraries(${target} PRIVATE ckpt::ckpt Catch2::Catch2WithMain)
  add_dependencies(${target} ckpt)
endfunction()

# A test's tags become its labels, by which ./dev chooses: see docs/building.md.
function(ckpt_discover_tests target)
  catch_discover_tests(${target} DISCOVERY_MODE PRE_TEST ADD_TAGS_AS_LABELS PROPERTIES TIMEOUT 900 ${ARGN})
endfunction()

ckpt_add_tests(ckpt-tests 7
  cli/commands_test.cpp
  cli/import_test.cpp
  cli/run_test.cpp
  events/appending_test.cpp
  events/events_test.cpp
  events/spikes_test.cpp
  faults/damage_test.cpp
  faults/io_errors_test.cpp
  faults/no_locks_test.cpp
  faults/power_cut_test.cpp
  faults/processes_test.cpp
  foreign/dcp_test.cpp
  foreign/formats_test.cpp
  foreign/pointers_test.cpp
  foreign/proof_test.cpp
  foreign/runs_test.cpp
  foreign/shared_rules_test.cpp
  foreign/succession_test.cpp
  format/append_file_test.cpp
  format/codec_test.cpp
  format/direct_read_test.cpp
  format/parsers_test.cpp
  format/round_trip_test.cpp
  healing/rewind_test.cpp
  healing/stored_windows_test.cpp
  healing/watches_test.cpp
  healing/windows_test.cpp
  health/guard_test.cpp
  health/loss_curves_test.cpp
  health/memory_profiles_test.cpp
  health/micro_batch_test.cpp
  health/nvml_declarations_test.cpp
  health/probes_test.cpp
  health/rules_test.cpp
  manager/life_cycle_test.cpp
  manager/missing_state_test.cpp
  manager/overhead_test.cpp
  manager/overlap_test.cpp
  manager/resume_test.cpp
  manager/save_path_test.cpp
  manager/saving_test.cpp
  manager/side_faults_test.cpp
  manager/signals_test.cpp
  manager/staging_test.cpp
  manager/streaming_test.cpp
  model/histories_test.cpp
  model/mirror_histories_test.cpp
  ranks/agreement_test.cpp
  ranks/commit_test.cpp
  ranks/restore_test.cpp
  ranks/srun_test.cpp
  retention/decide_test.cpp
  retention/policy_test.cpp
  store/copies_test.cpp
  store/fork_test.cpp
  store/lineage_test.cpp
  store/proof_test.cpp
  store/ownership_test.cpp
  store/prune_test.cpp
  store/repair_test.cpp
  store/sharing_test.cpp
  store/side_faults_test.cpp
  store/summary_test.cpp
  support/simulated_file_system.cpp
  tuner/tuner_test.cpp
  mirror/damage_test.cpp
  mirror/eviction_test.cpp
  mirror/faults_test.cpp
  mirror/ownership_test.cpp
  mirror/ranks_test.cpp
  mirror/rclone_test.cpp
  mirror/sync_test.cpp
  mirror/trainer_test.cpp)
target_link_libraries(ckpt-tests PRIVATE ckpt_internals nvml_stand_in)
ckpt_discover_tests(ckpt-tests)

ckpt_add_program(ckpt-scripted-trainer healing/scripted_trainer.cpp)
target_link_libraries(ckpt-scripted-trainer PRIVATE ckpt::ckpt CLI11::CLI11)

# It sees only the public headers, as a user's program does.
ckpt_add_tests(ckpt-compatibility-tests 0
  compatibility/calls_test.cpp
  compatibility/interfaces_test.cpp
  compatibility/types_test.cpp)
ckpt_discover_tests(ckpt-compatibility-tests)

# The lint checks the includes. The links can be checked only once the core is built.
find_package(Python REQUIRED COMPONENTS Interpreter)
add_test(NAME "each folder of the core links only to lower layers" COMMAND_EXPAND_LISTS
  COMMAND Python::Interpreter ${PROJECT_SOURCE_DIR}/tools/check_layers.py $<TARGET_OBJECTS:ckpt_core>)

# Only Clang can link the fuzzers, but every build compiles them.
add_library(ckpt_fuzzer OBJECT fuzz/foreign_fuzzer.cpp fuzz/parsers_fuzzer.cpp)
ckpt_set_defaults(ckpt_fuzzer)
target_link_libraries(ckpt_fuzzer PRIVATE ckpt::ckpt ckpt_internals)

if(CKPT_TORCH)
  ckpt_add_tests(ckpt-torch-tests 0
    adapter/accelerator_test.cpp
    adapter/data_test.cpp
    adapter/docs_test.cpp
    adapter/example_test.cpp
    adapter/healing_test.cpp
    adapter/micro_batches_test.cpp
    adapter/optimizers_test.cpp
    adapter/simulated_accelerator.cpp
    adapter/simulation_test.cpp
    adapter/tensors_test.cpp
    adapter/torch_save_test.cpp
    compatibility/torch_test.cpp)
  target_link_libraries(ckpt-torch-tests PRIVATE ckpt::torch ckpt_internals nvml_stand_in)
  ckpt_prefer_system_libstdcxx(ckpt-torch-tests)
  add_dependencies(ckpt-torch-tests ckpt-train-lm)
  include(docs/cpp_snippets.cmake)
  target_include_directories(ckpt-torch-tests SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/snippets)
  # LibTorch's threads spin while they wait, so two such tests on few cores crawl.
  ckpt_discover_tests(ckpt-torch-tests RUN_SERIAL ON)

  # Always built, so that it can't rot; gpu/run runs it.
  ckpt_add_tests(ckpt-gpu-tests 0 gpu/cuda_test.cpp adapter/accelerator_test.cpp)
  target_link_libraries(ckpt-gpu-tests PRIVATE ckpt::torch ckpt_internals)
  ckpt_prefer_system_libstdcxx(ckpt-gpu-tests)
  add_dependencies(ckpt-gpu-tests ckpt-train-lm)
endif()

if(CKPT_INSTALL AND CKPT_TORCH)
  foreach(way prefix archive fetch nvcc)
    add_test(NAME "install: ${way}" COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/install/run ${way} ${PROJECT_BINARY_DIR})
    set_tests_properties("install: ${way}" PROPERTIES TIMEOUT 900 COST 50 SKIP_RETURN_CODE 4
      ENVIRONMENT_MODIFICATION "PATH=path_list_prepend:${PROJECT_BINARY_DIR}/bin")
  endforeach()
  set_tests_properties("install: archive" "install: fetch" "install: nvcc" PROPERTIES LABELS slow)
endif()

if(CKPT_PYTHON AND CKPT_TORCH)
  function(ckpt_add_pytest name markers)
    add_test(NAME "python: ${name}" COMMAND Python::Interpreter -m pytest -q -m "${markers}")
    set_tests_properties("python: ${name}" PROPERTIES
      WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} TIMEOUT 1200 COST 100 ENVIRONMENT OMP_NUM_THREADS=1
      ENVIRONMENT_MODIFICATION
        "PATH=path_list_prepend:${PROJECT_BINARY_DIR}/bin;PYTHONPATH=path_list_prepend:${PROJECT_BINARY_DIR}/python"
      ${ARGN})
  endfunction()
  # Each test is in exactly one of these parts, which run side by side. One part for each file would spend
  # longer on importing PyTorch.
  ckpt_add_pytest("the package" "not slow and not (frameworks or torchrun)")
  ckpt_add_pytest("the frameworks and torchrun" "not slow and (frameworks or torchrun)")
  ckpt_add_pytest("slow torchrun jobs" "slow and torchrun" LABELS slow)
  ckpt_add_pytest("slow tests of buckets" "slow and buckets and not torchrun" LABELS slow)
  ckpt_add_pytest("other slow tests" "slow and not (buckets or installs or torchrun)" LABELS slow)
  # This part compiles the library twice.
  ckpt_add_pytest("installs with pip" "slow and installs" LABELS slow TIMEOUT 2400 COST 200)

  # Another Python can load the extension only if it uses the stable ABI.
  if(Python_VERSION VERSION_GREATER_EQUAL 3.12)
    add_test(NAME "python: the oldest versions" COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/oldest/run)
    set_tests_properties("python: the oldest versions" PROPERTIES
      LABELS slow TIMEOUT 1200 COST 100 ENVIRONMENT OMP_NUM_THREADS=1
      ENVIRONMENT_MODIFICATION
        "PATH=path_list_prepend:${PROJECT_BINARY_DIR}/bin;PYTHONPATH=set:${PROJECT_BINARY_DIR}/python")
  endif()
endif()
