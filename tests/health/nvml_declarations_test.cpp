#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#include <catch2/catch_test_macros.hpp>
#include <cstddef>

#include "health/nvml_api.hpp"

namespace ours = ckpt::internal::nvml;

namespace {

// What we call each of NVIDIA's types.
template <typename T>
struct Ours {
  using Type = std::conditional_t<std::is_enum_v<T> && sizeof(T) == sizeof(int), int, T>;
};
template <typename T>
struct Ours<T*> {
  using Type = typename Ours<T>::Type*;
};
template <typename Result, typename... Args>
struct Ours<Result(Args...)> {
  using Type = typename Ours<Result>::Type(typename Ours<Args>::Type...);
};
template <>
struct Ours<nvmlDevice_t> {
  using Type = ours::Handle;
};
template <>
struct Ours<nvmlMemory_t> {
  using Type = ours::Memory;
};
template <>
struct Ours<nvmlUtilization_t> {
  using Type = ours::Utilization;
};
template <>
struct Ours<nvmlProcessInfo_t> {
  using Type = ours::Process;
};

}  // namespace

TEST_CASE("our declarations of NVML are those of nvml.h") {
#define CHECK_SIGNATURE(member, symbol, ...) \
  CHECK(std::is_same_v<Ours<decltype(&(symbol))>::Type, decltype(ours::Functions::member)>);
  CKPT_NVML_FUNCTIONS(CHECK_SIGNATURE)

#define CHECK_FIELD(theirs, their_field, our_field)                                \
  CHECK(sizeof(theirs) == sizeof(Ours<theirs>::Type));                             \
  CHECK(offsetof(theirs, their_field) == offsetof(Ours<theirs>::Type, our_field)); \
  CHECK(std::is_same_v<decltype(theirs::their_field), decltype(Ours<theirs>::Type::our_field)>)
  CHECK_FIELD(nvmlMemory_t, total, total);
  CHECK_FIELD(nvmlMemory_t, used, used);
  CHECK_FIELD(nvmlUtilization_t, gpu, gpu);
  CHECK_FIELD(nvmlProcessInfo_t, pid, pid);
  CHECK_FIELD(nvmlProcessInfo_t, usedGpuMemory, used_memory);

  CHECK(ours::success == NVML_SUCCESS);
  CHECK(ours::insufficient_size == NVML_ERROR_INSUFFICIENT_SIZE);
  CHECK(ours::gpu_sensor == NVML_TEMPERATURE_GPU);
  CHECK(ours::uncorrected == NVML_MEMORY_ERROR_TYPE_UNCORRECTED);
  CHECK(ours::since_driver_load == NVML_VOLATILE_ECC);
  CHECK(ours::thermal_slowdown_bits ==
        (nvmlClocksEventReasonSwThermalSlowdown | nvmlClocksThrottleReasonHwThermalSlowdown));
  CHECK(ours::not_available == static_cast<unsigned long long>(NVML_VALUE_NOT_AVAILABLE));
  CHECK(ours::text_size == NVML_DEVICE_NAME_V2_BUFFER_SIZE);
  CHECK(ours::text_size == NVML_DEVICE_UUID_V2_BUFFER_SIZE);
}
