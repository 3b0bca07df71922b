ckpt_add_program(ckpt-train-lm train_lm/corpus.cpp train_lm/main.cpp train_lm/settings.cpp)
target_compile_definitions(ckpt-train-lm PRIVATE DEFAULT_DATA="${PROJECT_SOURCE_DIR}/docs")
target_link_libraries(ckpt-train-lm PRIVATE ckpt::torch CLI11::CLI11)
