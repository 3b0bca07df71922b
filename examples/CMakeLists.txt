ckpt_add_program(ckpt-train-raw raw_buffers.cpp)
target_link_libraries(ckpt-train-raw PRIVATE ckpt::ckpt)

if(CKPT_TORCH)
  ckpt_add_program(ckpt-train-lm train_lm/corpus.cpp train_lm/main.cpp train_lm/settings.cpp)
  target_compile_definitions(ckpt-train-lm PRIVATE DEFAULT_DATA="${PROJECT_SOURCE_DIR}/docs")
  target_link_libraries(ckpt-train-lm PRIVATE ckpt::torch CLI11::CLI11)
endif()
