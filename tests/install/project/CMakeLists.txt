# A user's project. tests/install/run copies it out of the checkout.
cmake_minimum_required(VERSION 3.25)
project(trainer LANGUAGES CXX)

if(CKPT_URL)
  include(FetchContent)
  set(CKPT_TORCH OFF)
  FetchContent_Declare(ckpt GIT_REPOSITORY ${CKPT_URL} GIT_TAG main)
  FetchContent_MakeAvailable(ckpt)
elseif(CORE_ONLY)
  find_package(ckpt 0.1 REQUIRED COMPONENTS core)
else()
  find_package(ckpt 0.1 REQUIRED)
  add_executable(with_torch with_torch.cpp)
  target_link_libraries(with_torch PRIVATE ckpt::torch)
endif()

add_executable(raw_buffers raw_buffers.cpp)
target_link_libraries(raw_buffers PRIVATE ckpt::ckpt)
