ckpt_add_program(ckpt-bench-codec codec.cpp)
target_link_libraries(ckpt-bench-codec PRIVATE ckpt::ckpt ckpt_internals)

ckpt_add_program(ckpt-bench-idle idle_step.cpp)
target_link_libraries(ckpt-bench-idle PRIVATE ckpt::ckpt ckpt_internals)

ckpt_add_program(ckpt-bench-ranks ranks.cpp)
target_link_libraries(ckpt-bench-ranks PRIVATE ckpt::ckpt ckpt_internals)
