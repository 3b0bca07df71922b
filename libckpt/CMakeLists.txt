ckpt_add_library(ckpt_core
  src/fs/files.cpp
  src/fs/flock.cpp
  src/fs/real_file_system.cpp
  src/health/cgroup.cpp
  src/health/gpu_probe.cpp
  src/health/gpu_rules.cpp
  src/health/host_probe.cpp
  src/health/limits.cpp
  src/health/memory_rule.cpp
  src/health/memory_watch.cpp
  src/health/monitor.cpp
  src/health/report.cpp
  src/health/signal_watch.cpp
  src/health/visible_gpus.cpp
  src/manager/manager.cpp
  src/manager/micro_batches.cpp
  src/manager/options.cpp
  src/manager/restore.cpp
  src/manager/resume.cpp
  src/manager/run.cpp
  src/manager/save_once.cpp
  src/manager/saver.cpp
  src/manager/schedule.cpp
  src/manager/state_of.cpp
  src/manager/tracked.cpp
  src/pipeline/checkpoint_files.cpp
  src/pipeline/host_buffer.cpp
  src/pipeline/parallel.cpp
  src/pipeline/snapshot.cpp
  src/pipeline/snapshot_writer.cpp
  src/pipeline/tensor_reader.cpp
  src/pipeline/transfer.cpp
  src/retention/decide.cpp
  src/retention/policy_text.cpp
  src/retention/settings.cpp
  src/store/annotate.cpp
  src/store/catalog.cpp
  src/store/checkpoint.cpp
  src/store/context.cpp
  src/store/entry.cpp
  src/store/find_runs.cpp
  src/store/lineage.cpp
  src/store/locks.cpp
  src/store/membership.cpp
  src/store/names.cpp
  src/store/newest_good.cpp
  src/store/open_checkpoint.cpp
  src/store/policy_file.cpp
  src/store/prune.cpp
  src/store/prune_plan.cpp
  src/store/refs.cpp
  src/store/removal.cpp
  src/store/rollback.cpp
  src/store/state.cpp
  src/store/store.cpp
  src/store/writer.cpp)
add_library(ckpt::ckpt ALIAS ckpt_core)
target_include_directories(ckpt_core PUBLIC include)
target_include_directories(ckpt_core SYSTEM PRIVATE ${TOMLPP_INCLUDE_DIR})
target_link_libraries(ckpt_core
  PUBLIC ckpt_formats
  PRIVATE ckpt_internals Boost::filesystem Threads::Threads ${CMAKE_DL_LIBS})

if(CKPT_TORCH)
  add_subdirectory(torch)
endif()
