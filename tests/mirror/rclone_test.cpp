#include <csignal>

#include "base/child.hpp"
#include "mirror/range_cache.hpp"
#include "mirror/rclone_settings.hpp"
#include "mirror/support.hpp"

namespace rclone_parts {
namespace {

TEST_CASE("a mirror's address takes the ordinary spellings, and never a secret") {
  const auto [given, text, for_rclone] = GENERATE(table<std::string, std::string, std::string>({
      {"s3://lab/gpt", "s3://lab/gpt", ":s3:lab/gpt"},
      {"S3:/lab/Gpt//", "s3://lab/Gpt", ":s3:lab/Gpt"},
      {"s3a://lab", "s3://lab", ":s3:lab"},
      {"gcs://lab/a b/$(c):d@e", "gs://lab/a b/$(c):d@e", ":gcs:lab/a b/$(c):d@e"},
      {"az://lab/gpt", "az://lab/gpt", ":azureblob:lab/gpt"},
      {"rclone:nas:/runs/gpt/", "rclone:nas:/runs/gpt", "nas:/runs/gpt"},
      {"rclone:nas:", "rclone:nas:", "nas:"},
  }));
  CHECK(parse_address(given).text == text);
  CHECK(rclone_path(parse_address(given)) == for_rclone);
}

TEST_CASE("an address that is no mirror's is refused, without repeating a secret") {
  const std::string given =
      GENERATE("s3://", "https://lab/gpt", "s3://key:hush@lab/gpt", "az://lab?sig=hush", "rclone:nas",
               "rclone::s3,secret_access_key=hush:lab", "rclone:nas,pass=hush:x", "s3://lab/../x");
  CHECK_THAT(error_from(ErrorCode::invalid_argument, [&] { parse_address(given); }),
             !ContainsSubstring("hush"));
  CHECK_THAT(error_from(ErrorCode::invalid_argument, [] { Manager("s3://key:hush@lab/gpt"); }),
             !ContainsSubstring("hush"));
}

TEST_CASE("each cloud's own variables reach rclone, and those that would hide files do not") {
  const auto translated = [](const char* address, const Variables& given) {
    return rclone_environment(parse_address(address), given);
  };
  Variables s3 = translated("s3://lab", {{"AWS_ENDPOINT_URL", "http://127.0.0.1:1"},
                                         {"AWS_DEFAULT_REGION", "eu-west-1"},
                                         {"AWS_CA_BUNDLE", "/ca.pem"},
                                         {"RCLONE_S3_CHUNK_SIZE", "64M"},
                                         {"RCLONE_MAX_AGE", "1h"},
                                         {"RCLONE_DRY_RUN", "true"}});
  CHECK(s3["RCLONE_S3_ENDPOINT"] == "http://127.0.0.1:1");
  CHECK(s3["RCLONE_S3_PROVIDER"] == "Other");
  CHECK(s3["RCLONE_S3_REGION"] == "eu-west-1");
  CHECK(s3["RCLONE_CA_CERT"] == "/ca.pem");
  CHECK(s3["RCLONE_S3_CHUNK_SIZE"] == "64M");
  CHECK(s3.count("AWS_CA_BUNDLE") + s3.count("RCLONE_MAX_AGE") + s3.count("RCLONE_DRY_RUN") == 0);
  CHECK(translated("s3://lab", {}).at("RCLONE_S3_PROVIDER") == "AWS");

  Variables azure =
      translated("az://lab", {{"AZURE_STORAGE_CONNECTION_STRING",
                               "DefaultEndpointsProtocol=https;AccountName=lab;AccountKey=a2V5==;"
                               "EndpointSuffix=core.windows.net"}});
  CHECK(azure["RCLONE_AZUREBLOB_ACCOUNT"] == "lab");
  CHECK(azure["RCLONE_AZUREBLOB_KEY"] == "a2V5==");
  CHECK(azure.count("RCLONE_AZUREBLOB_ENDPOINT") + azure.count("RCLONE_AZUREBLOB_ENV_AUTH") == 0);
  CHECK(translated("az://lab", {{"AZURE_STORAGE_ACCOUNT", "lab"}, {"AZURE_STORAGE_SAS_TOKEN", "sig=1"}})
            .at("RCLONE_AZUREBLOB_SAS_URL") == "https://lab.blob.core.windows.net?sig=1");
}

Child shell(const std::string& script) { return {"/bin/sh", {"-c", script}, current_environment()}; }

bool is_alive(pid_t pid) {
  const std::string status = read_text(fmt::format("/proc/{}/stat", pid));
  return !status.empty() && status.find(") Z") == std::string::npos;
}

TEST_CASE("a child gets its input, and its output and status come back") {
  Child child = shell("cat; echo no >&2; exit 3");
  child.input.assign(3 << 20, 'x');
  std::string output, errors;
  child.on_output = [&](std::string_view text) { output += text; };
  child.on_error_output = [&](std::string_view text) { errors += text; };
  CHECK(run_child(child)->code == 3);
  CHECK(output == child.input);
  CHECK(errors == "no\n");
}

TEST_CASE(
    "a child ends when its caller throws or is killed, and a signal to the caller's group passes it by") {
  const TempDir temp;
  Child child = shell("echo $$ >" + shell_word(temp / "new") + "; mv " + shell_word(temp / "new") + " " +
                      shell_word(temp / "pid") + "; exec sleep 60");
  if (GENERATE(true, false)) {
    child.tick = [&] {
      if (fs::exists(temp / "pid")) throw std::runtime_error("enough");
    };
    CHECK_THROWS(run_child(child));
  } else {
    const pid_t caller = start_child([&] {
      setpgid(0, 0);
      std::signal(SIGTERM, [](int) {});
      return run_child(child)->code;
    });
    while (!fs::exists(temp / "pid")) sleep_seconds(0.01);
    kill(-caller, SIGTERM);
    sleep_seconds(0.1);
    CHECK(is_alive(std::stoi(read_text(temp / "pid"))));
    kill(caller, SIGKILL);
    CHECK(wait_for(caller) == 128 + SIGKILL);
  }
  const pid_t pid = std::stoi(read_text(temp / "pid"));
  for (int tries = 0; tries < 500 && is_alive(pid); ++tries) sleep_seconds(0.01);
  CHECK(!is_alive(pid));
}

// Each byte of its one file follows from its offset.
class CountingRemote final : public Remote {
 public:
  static std::byte at(std::uint64_t offset) { return static_cast<std::byte>(offset % 251); }

  void read(const std::string&, std::uint64_t offset, std::uint64_t size, const Sink& sink) override {
    Bytes part(size);
    for (std::byte& byte : part) byte = at(offset++);
    sink(part);
    bytes += size;
    ++calls;
  }
  Listing list(const std::string&) override { return {}; }
  void put(const Path&, const std::vector<std::string>&) override {}
  void get(const std::vector<std::string>&, const Path&) override {}
  void copy(const std::string&, const std::string&, bool) override {}
  void remove(const std::vector<std::string>&) override {}

  std::atomic<std::uint64_t> bytes = 0;
  std::atomic<int> calls = 0;
};

TEST_CASE("announced reads become few downloads of little more than was asked for") {
  const auto remote = std::make_shared<CountingRemote>();
  RangeCache cache(remote);
  // Two stretches lie far apart, and each has small gaps.
  std::vector<std::uint64_t> offsets;
  for (std::uint64_t next = 0; next < 200; ++next) offsets.push_back(next % 2 * 1'000'000 + next / 2 * 1020);
  for (const std::uint64_t offset : offsets) cache.expect({"file", offset, 1000});
  std::ranges::reverse(offsets);
  for (const std::uint64_t offset : offsets) {
    Bytes buffer(1000);
    REQUIRE(cache.read("file", offset, buffer) == 1000);
    REQUIRE(buffer.front() == CountingRemote::at(offset));
    REQUIRE(buffer.back() == CountingRemote::at(offset + 999));
  }
  CHECK(remote->calls == 2);
  CHECK(remote->bytes <= 210'000);
}

}  // namespace
}  // namespace rclone_parts
