#include "store/batch_sizes.hpp"

#include "base/names.hpp"
#include "formats/native/limits.hpp"
#include "formats/native/sealed_json.hpp"
#include "store/locks.hpp"

namespace ckpt::internal {
namespace {

constexpr std::string_view sizes_format = "libckpt batch sizes";

}  // namespace

std::string encode_batch_sizes(const BatchSizes& sizes) {
  return seal(sizes_format, {{"trainer", sizes.trainer},
                             {"in_use", sizes.in_use},
                             {"too_large", sizes.too_large},
                             {"tuning", sizes.tuning},
                             {"tuned", sizes.tuned},
                             {"on_trial", sizes.on_trial},
                             {"fits", sizes.fits},
                             {"ceiling", sizes.ceiling}});
}

BatchSizes parse_batch_sizes(std::string_view text) {
  BatchSizes sizes;
  unseal(text, sizes_format, [&](const Json& json) {
    const auto count = [&](const char* name) { return count_from_json(json.at(name)); };
    sizes = {json.at("trainer"), count("in_use"),
             count("too_large"), json.at("tuning"),
             count("tuned"),     count("on_trial"),
             count("fits"),      json.contains("ceiling") ? count("ceiling") : 0};
  });
  return sizes;
}

BatchSizes read_batch_sizes(const Context& context) {
  try {
    const auto text = read_file(*context.fs, context.directory / sizes_name, limits::json_bytes);
    return text ? parse_batch_sizes(*text) : BatchSizes{};
  } catch (const Error& error) {
    context.log.warn("{} can't be read, so the micro-batch size from earlier starts is not used: {}",
                     sizes_name, error.what());
    return {};
  }
}

void update_batch_sizes(const Context& context, const std::function<void(BatchSizes&)>& change) {
  try {
    const Lock lock = lock_store(context);
    const BatchSizes before = read_batch_sizes(context);
    BatchSizes sizes = before;
    change(sizes);
    if (sizes != before) replace_file(*context.fs, context.directory / sizes_name, encode_batch_sizes(sizes));
  } catch (const Error& error) {
    context.log.warn("the micro-batch size could not be stored for the next start: {}", error.what());
  }
}

}  // namespace ckpt::internal
