#include "mirror/rclone_settings.hpp"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <sstream>
#include <string_view>

namespace ckpt::internal {
namespace {

// Each is the start of a name, after "RCLONE_".
constexpr std::array<std::string_view, 27> unwanted_settings{
    "DRY_RUN", "INTERACTIVE", "PROGRESS",     "VERBOSE",         "QUIET",     "LOG_",     "SYSLOG",
    "DUMP",    "STATS",       "EXCLUDE",      "INCLUDE",         "FILTER",    "FILES_",   "MIN_",
    "MAX_AGE", "MAX_SIZE",    "MAX_DEPTH",    "IGNORE_EXISTING", "IMMUTABLE", "UPDATE",   "BACKUP_DIR",
    "SUFFIX",  "INPLACE",     "COMPARE_DEST", "COPY_DEST",       "RC_",       "ERROR_ON_"};

class RcloneSettings {
 public:
  explicit RcloneSettings(Variables& variables) : variables_(variables) {}

  // Returns the first of these variables that is set, or "".
  std::string first(std::initializer_list<const char*> names) const {
    for (const char* name : names) {
      const auto found = variables_.find(name);
      if (found != variables_.end() && !found->second.empty()) return found->second;
    }
    return {};
  }

  void set_default(const std::string& name, const std::string& value) const {
    if (!value.empty()) variables_.emplace("RCLONE_" + name, value);
  }

 private:
  Variables& variables_;
};

void set_up_s3(const RcloneSettings& settings) {
  settings.set_default("S3_ENDPOINT", settings.first({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}));
  const std::string endpoint = settings.first({"RCLONE_S3_ENDPOINT"});
  const bool is_amazon = endpoint.empty() || endpoint.find(".amazonaws.com") != std::string::npos;
  settings.set_default("S3_PROVIDER", is_amazon ? "AWS" : "Other");
  settings.set_default("S3_REGION", settings.first({"AWS_REGION", "AWS_DEFAULT_REGION"}));
  settings.set_default("S3_ENV_AUTH", "true");
}

void set_up_gcs(const RcloneSettings& settings) {
  settings.set_default("GCS_ENV_AUTH", "true");
  // Objects then get no access list of their own, which a bucket with uniform access would refuse.
  settings.set_default("GCS_BUCKET_POLICY_ONLY", "true");
  const std::string emulator = settings.first({"STORAGE_EMULATOR_HOST"});
  if (emulator.empty()) return;
  settings.set_default("GCS_ENDPOINT", (emulator.find("://") == std::string::npos ? "http://" : "") +
                                           emulator + (emulator.ends_with('/') ? "" : "/") + "storage/v1/");
  settings.set_default("GCS_ANONYMOUS", "true");
}

void set_up_azure(const RcloneSettings& settings) {
  Variables connection{
      {"AccountName", settings.first({"AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"})},
      {"AccountKey", settings.first({"AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY"})},
      {"SharedAccessSignature", settings.first({"AZURE_STORAGE_SAS_TOKEN"})},
      {"EndpointSuffix", "core.windows.net"}};
  std::istringstream fields(settings.first({"AZURE_STORAGE_CONNECTION_STRING"}));
  for (std::string name, value; std::getline(fields, name, '=') && std::getline(fields, value, ';');)
    connection[name] = value;
  const std::string &account = connection["AccountName"], &token = connection["SharedAccessSignature"];
  if (!account.empty())
    connection.emplace("BlobEndpoint", "https://" + account + ".blob." + connection["EndpointSuffix"]);
  if (connection["AccountKey"].empty() && !token.empty()) {
    settings.set_default("AZUREBLOB_SAS_URL",
                         connection["BlobEndpoint"] + (token.starts_with('?') ? "" : "?") + token);
    return;
  }
  settings.set_default("AZUREBLOB_ACCOUNT", account);
  settings.set_default("AZUREBLOB_KEY", connection["AccountKey"]);
  if (!connection["BlobEndpoint"].ends_with(".blob.core.windows.net"))
    settings.set_default("AZUREBLOB_ENDPOINT", connection["BlobEndpoint"]);
  if (settings.first({"RCLONE_AZUREBLOB_KEY", "RCLONE_AZUREBLOB_SAS_URL"}).empty())
    settings.set_default("AZUREBLOB_ENV_AUTH", "true");
}

}  // namespace

std::string rclone_path(const Address& address) {
  if (address.kind == Address::Kind::s3) return ":s3:" + address.path;
  if (address.kind == Address::Kind::gcs) return ":gcs:" + address.path;
  return address.kind == Address::Kind::azure ? ":azureblob:" + address.path : address.path;
}

Variables rclone_environment(const Address& address, Variables environment) {
  std::erase_if(environment, [](const auto& it) {
    const auto is_named = [&](std::string_view name) {
      return it.first.starts_with("RCLONE_" + std::string(name));
    };
    return it.first == "RCLONE_RC" || std::ranges::any_of(unwanted_settings, is_named);
  });
  const RcloneSettings settings(environment);
  if (address.kind == Address::Kind::s3) set_up_s3(settings);
  if (address.kind == Address::Kind::gcs) set_up_gcs(settings);
  if (address.kind == Address::Kind::azure) set_up_azure(settings);

  // rclone's S3 back end fails to start if this variable is set, so it gets the same file by its own option.
  if (address.kind == Address::Kind::s3 || address.kind == Address::Kind::rclone)
    settings.set_default("CA_CERT", settings.first({"AWS_CA_BUNDLE"}));
  environment.erase("AWS_CA_BUNDLE");

  // A missing bucket is a mistake to report, and not one to create.
  for (const char* name : {"S3_NO_CHECK_BUCKET", "GCS_NO_CHECK_BUCKET", "AZUREBLOB_NO_CHECK_CONTAINER"})
    settings.set_default(name, "true");
  // rclone would read each large file once more, for a hash that nothing here uses. Parts are still checked.
  for (const char* name : {"S3_DISABLE_CHECKSUM", "AZUREBLOB_DISABLE_CHECKSUM"})
    settings.set_default(name, "true");
  settings.set_default("S3_CHUNK_SIZE", "16M");
  settings.set_default("CONTIMEOUT", "10s");
  return environment;
}

}  // namespace ckpt::internal
