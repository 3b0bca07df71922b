// The plain types of release 0.1.0: each field's type, place and default, and each enumerator's number.
#include <catch2/catch_test_macros.hpp>
#include <ckpt/ckpt.hpp>
#include <source_location>

namespace released_types {
namespace {

using namespace ckpt;
using namespace std::chrono_literals;
using std::int64_t;
using std::optional;
using std::string;
using std::uint64_t;
using std::vector;
using Path = std::filesystem::path;

template <typename Struct, typename Type>
struct Field {
  Type Struct::* member;
  Type by_default;
  Type other;
  unsigned line;
};

// This compiles only if the member still has exactly that type. A type without == needs no values.
template <typename Type, typename Struct>
Field<Struct, Type> field(std::type_identity_t<Type> Struct::* member, Type by_default = {}, Type other = {},
                          std::source_location where = std::source_location::current()) {
  return {member, std::move(by_default), std::move(other), where.line()};
}

// std::vector declares == whether or not its elements have one.
template <typename Type>
constexpr bool is_comparable = std::equality_comparable<Type>;
template <typename Type>
constexpr bool is_comparable<vector<Type>> = std::equality_comparable<Type>;
template <typename Name>
constexpr bool is_comparable<vector<std::pair<Name, Checkpoint>>> = false;
template <typename Type>
constexpr bool is_comparable<optional<Type>> = is_comparable<Type>;

// Initialises the struct by position, so new fields may only follow the listed ones. Designated initialisers
// need the same order.
template <typename Struct, typename... Types>
void check_fields(const Field<Struct, Types>&... fields) {
  const Struct untouched{};
  const Struct by_position{fields.other...};
  const void* previous = nullptr;
  const auto check = [&]<typename Type>(const Field<Struct, Type>& it) {
    INFO("the field on line " << it.line);
    const auto* address = static_cast<const void*>(&(by_position.*it.member));
    CHECK(std::less<>()(std::exchange(previous, address), address));
    if constexpr (is_comparable<Type>) {
      CHECK((untouched.*it.member == it.by_default));
      CHECK((by_position.*it.member == it.other));
    }
  };
  (check(fields), ...);
}

template <typename Enum>
void check_numbered_from_zero(std::initializer_list<Enum> values) {
  int expected = 0;
  for (const Enum value : values) CHECK(static_cast<int>(value) == expected++);
}

TEST_CASE("0.1.0: the options of a Manager keep their types, order and defaults") {
  check_fields(
      field<int64_t>(&Options::every, 0, 1), field<int64_t>(&Options::every_epochs, 0, 2),
      field<double>(&Options::every_seconds, 0, 3),
      field<Retention>(&Options::retention, {}, {.keep_last = 4}), field<HealthOptions>(&Options::health),
      field<int64_t>(&Options::micro_batch_size, 0, 5), field<Value>(&Options::config, {}, 6),
      field<bool>(&Options::async, true, false), field<bool>(&Options::overlap, false, true),
      field<bool>(&Options::share_unchanged, true, false),
      field<optional<uint64_t>>(&Options::max_staging_bytes, {}, 7), field<int>(&Options::threads, 0, 8),
      field<Logger>(&Options::log), field<int64_t>(&Options::log_every, 1, 9),
      field<int64_t>(&Options::readings_every, 100, 10), field<std::shared_ptr<Runtime>>(&Options::runtime),
      field<bool>(&Options::distributed, true, false), field<double>(&Options::rank_timeout_seconds, 600, 11),
      field<std::shared_ptr<Ranks>>(&Options::ranks));
  check_fields(field<optional<int64_t>>(&Retention::keep_last, {}, 1),
               field<optional<int64_t>>(&Retention::major_every, {}, 2),
               field<optional<int64_t>>(&Retention::keep_major, {}, 3),
               field<optional<int64_t>>(&Retention::keep_emergency, {}, 4),
               field<optional<int64_t>>(&Retention::keep_best, {}, 5),
               field<optional<string>>(&Retention::best_metric, {}, "score"),
               field<optional<BestMode>>(&Retention::best_mode, {}, BestMode::max),
               field<optional<std::chrono::seconds>>(&Retention::keep_within, {}, 6s),
               field<optional<std::chrono::seconds>>(&Retention::keep_abandoned_for, {}, 7s),
               field<optional<uint64_t>>(&Retention::max_bytes, {}, 8),
               field<optional<int64_t>>(&Retention::keep_spikes, {}, 9));
  check_fields(field<bool>(&HealthOptions::enabled, true, false),
               field<double>(&HealthOptions::memory_threshold, 0.9, 1),
               field<double>(&HealthOptions::memory_hysteresis, 0.05, 2),
               field<double>(&HealthOptions::cooldown_seconds, 300, 3),
               field<int64_t>(&HealthOptions::cooldown_steps, 5, 4),
               field<int64_t>(&HealthOptions::trend_steps, 64, 5),
               field<int64_t>(&HealthOptions::retry_steps, 2, 6),
               field<bool>(&HealthOptions::shrink_micro_batch, true, false),
               field<double>(&HealthOptions::memory_interval_seconds, 0.005, 7),
               field<double>(&HealthOptions::probe_interval_seconds, 60, 8),
               field<double>(&HealthOptions::max_temperature, 85, 9),
               field<double>(&HealthOptions::pause_increment_seconds, 0.1, 10),
               field<double>(&HealthOptions::max_pause_seconds, 2, 11),
               field<vector<int>>(&HealthOptions::signals, {SIGTERM, SIGUSR1}, {SIGHUP}));
}

TEST_CASE("0.1.0: the arguments and results of a Manager's calls keep their types, order and defaults") {
  check_fields(field<int64_t>(&Progress::step, 0, 1), field<int64_t>(&Progress::epoch, 0, 2),
               field<int64_t>(&Progress::batch_index, 0, 3), field<int64_t>(&Progress::samples, 0, 4),
               field<int64_t>(&Progress::epoch_samples, 0, 5), field<int64_t>(&Progress::world_size, 1, 6),
               field<int64_t>(&Progress::rank, 0, 7));
  check_fields(field<bool>(&ResumeOptions::required, false, true),
               field<Path>(&ResumeOptions::init_from, {}, "a"),
               field<vector<string>>(&ResumeOptions::only, {}, {"b"}),
               field<vector<string>>(&ResumeOptions::skip, {}, {"c"}),
               field<bool>(&ResumeOptions::accept_unhealthy, false, true));
  check_fields(field<optional<double>>(&StepInfo::loss, {}, 1),
               field<optional<double>>(&StepInfo::learning_rate, {}, 2),
               field<optional<double>>(&StepInfo::grad_norm, {}, 3),
               field<Metrics>(&StepInfo::metrics, {}, {{"a", 4}}),
               field<std::function<void(StepInfo&)>>(&StepInfo::complete));
  check_fields(field<bool>(&SaveOptions::major, false, true),
               field<optional<double>>(&SaveOptions::loss, {}, 1),
               field<Metrics>(&SaveOptions::metrics, {}, {{"a", 2}}));
  check_fields(field<bool>(&Advice::stop, false, true), field<bool>(&Advice::saved, false, true),
               field<int64_t>(&Advice::micro_batch_size, 0, 1));
  check_fields(field<int64_t>(&MicroBatch::begin, 0, 1), field<int64_t>(&MicroBatch::size, 0, 2),
               field<double>(&MicroBatch::weight, 1, 3));
  check_fields(field<int64_t>(&TuneOptions::min_size, 1, 2), field<int64_t>(&TuneOptions::max_size, 4096, 3),
               field<int64_t>(&TuneOptions::steps, 5, 4), field<double>(&TuneOptions::headroom, 0.05, 5),
               field<double>(&TuneOptions::max_slowdown, 0.1, 6),
               field<double>(&TuneOptions::timeout_seconds, 60, 7),
               field<bool>(&TuneOptions::again, false, true));
}

TEST_CASE("0.1.0: tensors and devices keep their fields") {
  float element = 0;
  check_fields(field<Shape>(&Shard::whole, {}, {1}), field<Shape>(&Shard::offset, {}, {2}),
               field<int>(&Shard::copies, 1, 3), field<int>(&Shard::copy, 0, 4));
  check_fields(field<void*>(&TensorView::data, nullptr, &element),
               field<DType>(&TensorView::dtype, DType::float32, DType::int8),
               field<Shape>(&TensorView::shape, {}, {1}), field<Shape>(&TensorView::strides, {}, {2}),
               field<std::shared_ptr<Device>>(&TensorView::device),
               field<std::shared_ptr<void>>(&TensorView::owner, {}, std::make_shared<int>()),
               field<optional<Shard>>(&TensorView::shard, {}, Shard{}),
               field<bool>(&TensorView::per_rank, false, true),
               field<bool>(&TensorView::steady, false, true));
  check_fields(field<std::size_t>(&SavedTensor::id, 0, 1),
               field<DType>(&SavedTensor::dtype, DType::float32, DType::int8),
               field<Shape>(&SavedTensor::shape, {}, {2}), field<Hash128>(&SavedTensor::hash, {}, {3, 4}));
  check_fields(field<List>(&Tuple::items, {}, {1, 2}));
  check_fields(field<uint64_t>(&DeviceMemory::allocated, 0, 1),
               field<uint64_t>(&DeviceMemory::reserved, 0, 2), field<uint64_t>(&DeviceMemory::peak, 0, 3),
               field<optional<uint64_t>>(&DeviceMemory::free, {}, 4),
               field<uint64_t>(&DeviceMemory::retries, 0, 5),
               field<optional<uint64_t>>(&DeviceMemory::fragments, {}, 6));
}

TEST_CASE("0.1.0: the descriptions of a checkpoint keep their fields") {
  check_fields(
      field<Progress>(&Metadata::at, {}, {.step = 1}), field<optional<double>>(&Metadata::loss, {}, 2),
      field<Metrics>(&Metadata::metrics, {}, {{"a", 3}}),
      field<Timestamp>(&Metadata::timestamp, {}, Timestamp(4s)),
      field<Kind>(&Metadata::kind, Kind::minor, Kind::major), field<string>(&Metadata::reason, "", "b"),
      field<int64_t>(&Metadata::micro_batch_size, 0, 5),
      field<int64_t>(&Metadata::full_micro_batch_size, 0, 6), field<bool>(&Metadata::finite, true, false),
      field<bool>(&Metadata::alarm, false, true), field<string>(&Metadata::suspect, "", "c"),
      field<bool>(&Metadata::first_rank_only, false, true));
  check_fields(
      field<string>(&CheckpointInfo::id, "", "a"), field<Path>(&CheckpointInfo::path, {}, "b"),
      field<int64_t>(&CheckpointInfo::step, 0, 1), field<optional<Metadata>>(&CheckpointInfo::metadata),
      field<string>(&CheckpointInfo::parent, "", "c"), field<uint64_t>(&CheckpointInfo::bytes, 0, 2),
      field<uint64_t>(&CheckpointInfo::shared_bytes, 0, 3),
      field<uint64_t>(&CheckpointInfo::tensor_bytes, 0, 4),
      field<Status>(&CheckpointInfo::status, Status::ok, Status::damaged),
      field<string>(&CheckpointInfo::problem, "", "d"), field<bool>(&CheckpointInfo::live, false, true),
      field<bool>(&CheckpointInfo::pinned, false, true), field<bool>(&CheckpointInfo::copied_in, false, true),
      field<string>(&CheckpointInfo::format, "libckpt", "e"), field<string>(&CheckpointInfo::series, "", "f"),
      field<vector<string>>(&CheckpointInfo::unknown, {}, {"g"}));
  check_fields(field<optional<double>>(&TensorStats::min, {}, 1),
               field<optional<double>>(&TensorStats::max, {}, 2),
               field<optional<double>>(&TensorStats::mean, {}, 3), field<uint64_t>(&TensorStats::nans, 0, 4),
               field<uint64_t>(&TensorStats::infinities, 0, 5));
}

TEST_CASE("0.1.0: the arguments and results of a Store's calls and of conversions keep their fields") {
  check_fields(field<Retention>(&PruneOptions::overrides, {}, {.keep_last = 1}),
               field<bool>(&PruneOptions::dry_run, false, true));
  check_fields(field<CheckpointInfo>(&PruneDecision::checkpoint),
               field<bool>(&PruneDecision::keep, true, false),
               field<string>(&PruneDecision::reason, "", "a"));
  check_fields(field<vector<PruneDecision>>(&PruneReport::decisions),
               field<uint64_t>(&PruneReport::freed_bytes, 0, 1),
               field<vector<string>>(&PruneReport::warnings, {}, {"a"}),
               field<vector<string>>(&PruneReport::errors, {}, {"b"}));
  check_fields(field<CheckpointInfo>(&RollbackReport::latest),
               field<vector<CheckpointInfo>>(&RollbackReport::abandoned),
               field<vector<CheckpointInfo>>(&RollbackReport::revived),
               field<string>(&RollbackReport::reason, "", "a"));
  check_fields(field<bool>(&RunStatus::finished, false, true),
               field<optional<Timestamp>>(&RunStatus::last_progress, {}, Timestamp(1s)));
  check_fields(field<optional<int64_t>>(&ImportOptions::step, {}, 1),
               field<bool>(&ImportOptions::major, false, true),
               field<vector<std::pair<string, Checkpoint>>>(&ImportOptions::parts),
               field<Logger>(&ImportOptions::log), field<ProgressReport>(&ImportOptions::progress));
  check_fields(field<vector<string>>(&ExportOptions::only, {}, {"a"}),
               field<optional<DType>>(&ExportOptions::dtype, {}, DType::float16),
               field<bool>(&ExportOptions::force, false, true), field<Logger>(&ExportOptions::log),
               field<ProgressReport>(&ExportOptions::progress));
  check_fields(field<vector<string>>(&DiffOptions::only, {}, {"a"}),
               field<ProgressReport>(&DiffOptions::progress));
  check_fields(field<string>(&Difference::name, "", "a"),
               field<optional<string>>(&Difference::first, {}, "b"),
               field<optional<string>>(&Difference::second, {}, "c"),
               field<optional<double>>(&Difference::largest_change, {}, 1));
}

TEST_CASE("0.1.0: the health readings keep their fields") {
  using Size = optional<uint64_t>;
  check_fields(field<int64_t>(&GpuProcess::pid, 0, 1), field<Size>(&GpuProcess::memory_used, {}, 2));
  check_fields(field<int>(&GpuReading::index, 0, 1), field<optional<string>>(&GpuReading::name, {}, "a"),
               field<optional<string>>(&GpuReading::uuid, {}, "b"),
               field<Size>(&GpuReading::memory_total, {}, 2), field<Size>(&GpuReading::memory_used, {}, 3),
               field<optional<double>>(&GpuReading::load, {}, 4),
               field<optional<double>>(&GpuReading::temperature, {}, 5),
               field<optional<bool>>(&GpuReading::thermal_slowdown, {}, true),
               field<Size>(&GpuReading::ecc_errors, {}, 6),
               field<optional<vector<GpuProcess>>>(&GpuReading::processes));
  check_fields(field<Size>(&HostReading::memory_total, {}, 1), field<Size>(&HostReading::memory_used, {}, 2),
               field<Size>(&HostReading::memory_available, {}, 3),
               field<Size>(&HostReading::cgroup_limit, {}, 4), field<Size>(&HostReading::cgroup_used, {}, 5),
               field<Size>(&HostReading::disk_free, {}, 6));
  check_fields(field<vector<GpuReading>>(&HealthReport::gpus),
               field<string>(&HealthReport::no_gpu_reason, "", "a"), field<HostReading>(&HealthReport::host),
               field<Size>(&HealthReport::gpu_memory_total, {}, 1),
               field<Size>(&HealthReport::gpu_memory_used, {}, 2),
               field<optional<double>>(&HealthReport::gpu_mean_load, {}, 3));
}

TEST_CASE("0.1.0: enumerators keep their numbers and names") {
  check_numbered_from_zero({ErrorCode::invalid_argument, ErrorCode::invalid_state, ErrorCode::not_found,
                            ErrorCode::io, ErrorCode::no_space, ErrorCode::damaged, ErrorCode::unsupported,
                            ErrorCode::mismatch, ErrorCode::busy, ErrorCode::out_of_memory,
                            ErrorCode::rank_lost});
  check_numbered_from_zero({LogLevel::info, LogLevel::warning, LogLevel::error});
  check_numbered_from_zero({Kind::minor, Kind::major, Kind::emergency});
  check_numbered_from_zero({Status::ok, Status::damaged, Status::incomplete, Status::unreadable});
  check_numbered_from_zero({BestMode::min, BestMode::max});
  check_numbered_from_zero({Scope::replicated, Scope::per_rank});
  using enum DType;
  check_numbered_from_zero({boolean,
                            uint8,
                            uint16,
                            uint32,
                            uint64,
                            int8,
                            int16,
                            int32,
                            int64,
                            float16,
                            bfloat16,
                            float32,
                            float64,
                            complex32,
                            bcomplex32,
                            complex64,
                            complex128,
                            float8_e5m2,
                            float8_e4m3fn,
                            float8_e5m2fnuz,
                            float8_e4m3fnuz,
                            float8_e8m0fnu,
                            float4_e2m1fn_x2,
                            qint8,
                            quint8,
                            qint32,
                            quint4x2,
                            quint2x4,
                            bits1x8,
                            bits2x4,
                            bits4x2,
                            bits8,
                            bits16,
                            uint1,
                            uint2,
                            uint3,
                            uint4,
                            uint5,
                            uint6,
                            uint7,
                            int1,
                            int2,
                            int3,
                            int4,
                            int5,
                            int6,
                            int7});
  CHECK(string(name_of(bfloat16)) == "bfloat16");
  CHECK(dtype_named("int64") == int64);
  CHECK(size_of(complex128) == 16);
  CHECK(string(name_of(Kind::emergency)) == "emergency");
  CHECK(string(name_of(Status::incomplete)) == "incomplete");
  STATIC_CHECK(exit_preempted == 75);
}

TEST_CASE("0.1.0: aliases name the same types") {
  STATIC_CHECK(std::same_as<Shape, vector<int64_t>>);
  STATIC_CHECK(std::same_as<Bytes, vector<std::byte>>);
  STATIC_CHECK(std::same_as<Hash128, std::array<uint64_t, 2>>);
  STATIC_CHECK(std::same_as<Key, std::variant<int64_t, string>>);
  STATIC_CHECK(std::same_as<List, vector<Value>>);
  STATIC_CHECK(std::same_as<Map::Entry, std::pair<Key, Value>>);
  STATIC_CHECK(std::same_as<Metrics, std::map<string, double>>);
  STATIC_CHECK(std::same_as<Devices, vector<std::shared_ptr<Device>>>);
  STATIC_CHECK(std::same_as<Timestamp, std::chrono::sys_time<std::chrono::microseconds>>);
  STATIC_CHECK(std::same_as<Logger, std::function<void(LogLevel, std::string_view)>>);
  STATIC_CHECK(std::same_as<ProgressReport, std::function<void(uint64_t, uint64_t)>>);
  // A further alternative would break every std::visit that names them all.
  STATIC_CHECK(std::same_as<Value::Node, std::variant<std::monostate, bool, int64_t, double, string, Bytes,
                                                      List, Tuple, Map, Tagged, TensorView, SavedTensor>>);
}

}  // namespace
}  // namespace released_types
