ckpt_add_library(ckpt_torch
  src/device.cpp
  src/module.cpp
  src/optimizer.cpp
  src/ranks.cpp
  src/runtime.cpp
  src/sampler.cpp
  src/scheduler.cpp
  src/tensor.cpp)
add_library(ckpt::torch ALIAS ckpt_torch)
target_include_directories(ckpt_torch PUBLIC include)
target_link_libraries(ckpt_torch PUBLIC ckpt::ckpt torch)

# Reading LibTorch's headers is most of the work, so it is done once.
set_target_properties(ckpt_torch PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
