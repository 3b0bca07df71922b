ckpt_add_program(ckpt
  completion.cpp
  describe.cpp
  diff.cpp
  export.cpp
  fork.cpp
  health.cpp
  help.cpp
  import.cpp
  inspect.cpp
  json.cpp
  list.cpp
  log.cpp
  main.cpp
  output.cpp
  pin.cpp
  policy.cpp
  progress.cpp
  prometheus.cpp
  prune.cpp
  record.cpp
  repair.cpp
  report.cpp
  report/chart.cpp
  report/page.cpp
  report/run_charts.cpp
  rollback.cpp
  run.cpp
  save.cpp
  status.cpp
  suggestion.cpp
  sync.cpp
  verify.cpp)
target_compile_definitions(ckpt PRIVATE CKPT_VERSION="${PROJECT_VERSION}")
target_link_libraries(ckpt PRIVATE ckpt::ckpt ckpt_internals CLI11::CLI11)

# Each command would spend most of its compile time on the same JSON templates.
set_target_properties(ckpt PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
