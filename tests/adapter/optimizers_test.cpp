#include "adapter/support.hpp"

namespace optim = torch::optim;

namespace {

void take_step(torch::nn::Sequential& net, optim::Optimizer& optimizer) {
  const torch::Tensor input = torch::randn({6, 4});
  optimizer.step([&] {
    optimizer.zero_grad();
    torch::Tensor loss = (net->forward(input) - input.sum(1, true)).square().mean();
    loss.backward();
    return loss;
  });
}

// Resumes into an optimizer that was built with other values, and trains on beside the unbroken one.
template <typename Optimizer, typename Options>
void check_resume(const Options& first, const std::optional<Options>& second) {
  const TempDir temp;
  const auto make = [&](torch::nn::Sequential& net, const Options& a, const Options& b) {
    if (!second) return std::make_unique<Optimizer>(net->parameters(), a);
    auto optimizer =
        std::make_unique<Optimizer>(std::vector{optim::OptimizerParamGroup(net[0]->parameters()),
                                                optim::OptimizerParamGroup(net[4]->parameters())},
                                    a);
    static_cast<Options&>(optimizer->param_groups()[1].options()) = b;
    return optimizer;
  };
  const auto run = [&](torch::nn::Sequential& net, Optimizer& optimizer) {
    optim::StepLR scheduler(optimizer, 2, 0.5);
    ckpt::Manager manager(temp.path, {.every = 3});
    manager.track("model", ckpt::state_of(net));
    manager.track("optimizer", ckpt::state_of(optimizer));
    manager.track("scheduler", ckpt::state_of(scheduler));
    for (ckpt::Progress at = manager.resume(); at.step < 5;) {
      take_step(net, optimizer);
      scheduler.step();
      at.advance();
      manager.after_step(at);
    }
  };
  auto unbroken = small_net(), resumed = small_net();
  const auto original = make(unbroken, first, second.value_or(first));
  const auto fresh = make(resumed, Options(0.777), Options(0.888));
  run(unbroken, *original);
  run(resumed, *fresh);
  CHECK(live_steps(temp.path) == Steps{3});
  CHECK(same_state(*unbroken, *resumed));
  for (std::size_t group = 0; group < fresh->param_groups().size(); ++group) {
    CHECK((static_cast<Options&>(fresh->param_groups()[group].options()) ==
           static_cast<Options&>(original->param_groups()[group].options())));
  }
}

// Helpers for fixtures/optimizer_matching.json, which explains its own fields.
namespace matching {

using Json = nlohmann::json;

ckpt::Value value_of(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_integer()) return json.get<std::int64_t>();
  if (json.is_number()) return json.get<double>();
  if (json.is_string()) return json.get<std::string>();
  ckpt::List items;
  for (const Json& item : json) items.push_back(value_of(item));
  return items;
}

ckpt::Map map_of(const Json& object) {
  ckpt::Map map;
  for (const auto& [key, value] : object.items()) map.set(key, value_of(value));
  return map;
}

// Returns the saved group's options and its lists of parameters as one object.
Json saved_group(const Json& kind, const Json& group) {
  Json fields = kind.at("options");
  fields.update(group.value("options", Json::object()));
  for (const Json& name : group.value("without", Json::array())) fields.erase(name.get<std::string>());
  for (const char* key : {"params", "param_names"}) {
    if (group.contains(key)) fields[key] = group.at(key);
  }
  return fields;
}

ckpt::Value saved_optimizer(const Json& kind, const Json& saved) {
  ckpt::List groups;
  for (const Json& group : saved.at("groups")) groups.emplace_back(map_of(saved_group(kind, group)));
  const auto dtype = saved.value("dtype", "float32") == "float64" ? torch::kFloat64 : torch::kFloat32;
  ckpt::Map states;
  for (const auto& [key, shape] : saved.at("state").items()) {
    const std::int64_t number = std::stoll(key);
    ckpt::Map state = map_of(kind.at("scalars"));
    for (const Json& name : kind.at("moments"))
      state.set(name.get<std::string>(), ckpt::view_of(torch::full(shape.get<ckpt::Shape>(), number, dtype)));
    states.set(number, std::move(state));
  }
  return ckpt::Map{{"state", std::move(states)}, {"param_groups", std::move(groups)}};
}

// Registers the parameters in `model`, and returns their optimizer after one step.
std::unique_ptr<optim::Optimizer> live_optimizer(const Json& live, const ckpt::Shape& shape,
                                                 torch::nn::Module& model) {
  const auto add_parameters = [&](const Json& names) {
    std::vector<torch::Tensor> parameters;
    for (const Json& name : names) {
      parameters.push_back(model.register_parameter(name.get<std::string>(), torch::ones(shape)));
      parameters.back().mutable_grad() = torch::full(shape, -0.5);
    }
    return parameters;
  };
  std::vector<optim::OptimizerParamGroup> groups;
  for (const Json& names : live.at("groups")) groups.emplace_back(add_parameters(names));
  add_parameters(live.value("unoptimized", Json::array()));

  const auto kind = live.at("kind").get<std::string>();
  std::unique_ptr<optim::Optimizer> optimizer;
  if (kind == "Adam") optimizer = std::make_unique<optim::Adam>(groups, optim::AdamOptions(0.01));
  if (kind == "AdamW") optimizer = std::make_unique<optim::AdamW>(groups, optim::AdamWOptions(0.01));
  if (kind == "SGD") optimizer = std::make_unique<optim::SGD>(groups, optim::SGDOptions(0.01).momentum(0.9));
  REQUIRE(optimizer);
  optimizer->step();
  return optimizer;
}

using Moments = std::map<std::string, std::vector<float>>;

// The learning rate of each group, and the moments of each parameter by the parameter's name.
struct Contents {
  std::vector<double> rates;
  std::map<std::string, Moments> moments;

  bool operator==(const Contents&) const = default;
};

Contents contents_of(optim::Optimizer& optimizer, const torch::nn::Module& model) {
  const ckpt::Value captured = ckpt::state_of(optimizer, model)->capture();
  const auto& states = captured.as<ckpt::Map>().at("state").as<ckpt::Map>();
  Contents contents;
  for (const ckpt::Value& item : captured.as<ckpt::Map>().at("param_groups").as<ckpt::List>()) {
    const auto& group = item.as<ckpt::Map>();
    contents.rates.push_back(group.at("lr").as<double>());
    const auto& numbers = group.at("params").as<ckpt::List>();
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      Moments& moments = contents.moments[group.at("param_names").as<ckpt::List>()[i].as<std::string>()];
      const ckpt::Value* state = states.find(numbers[i].as<std::int64_t>());
      if (!state) continue;
      for (const auto& [key, value] : state->as<ckpt::Map>()) {
        const auto* view = value.get_if<ckpt::TensorView>();
        if (!view) continue;
        REQUIRE(view->dtype == ckpt::DType::float32);
        const auto* data = static_cast<const float*>(view->data);
        moments[std::get<std::string>(key)].assign(data, data + c10::multiply_integers(view->shape));
      }
    }
  }
  return contents;
}

// Returns the mismatches that an error of save_and_restore lists, sorted and without the tracked name.
std::vector<std::string> mismatches_in(const std::string& message) {
  const std::string prefix = "  it.";
  std::vector<std::string> mismatches;
  std::istringstream lines(message);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(prefix)) mismatches.push_back(line.substr(prefix.size()));
  }
  std::ranges::sort(mismatches);
  return mismatches;
}

void check_case(const Json& table, const Json& test) {
  const Json& expected = test.at(test.contains("expected") ? "expected" : "expected_cpp");
  const Json& kind = table.at("kinds").at(test.at("saved").at("kind").get<std::string>());
  const auto shape = table.at("parameter_shape").get<ckpt::Shape>();
  ckpt::Value saved = saved_optimizer(kind, test.at("saved"));
  torch::nn::Module model;
  const auto optimizer = live_optimizer(test.at("live"), shape, model);
  const bool is_named = test.at("live").at("named").get<bool>();
  const auto resume = [&] {
    save_and_restore(ckpt::state_of(saved),
                     is_named ? ckpt::state_of(*optimizer, model) : ckpt::state_of(*optimizer));
  };

  if (expected.contains("mismatch")) {
    const Contents before = contents_of(*optimizer, model);
    CHECK(mismatches_in(error_from(ckpt::ErrorCode::mismatch, resume)) ==
          expected.at("mismatch").get<std::vector<std::string>>());
    CHECK(contents_of(*optimizer, model) == before);
    return;
  }

  Contents wanted;
  for (const Json& group : test.at("saved").at("groups"))
    wanted.rates.push_back(saved_group(kind, group).at("lr").get<double>());
  const auto size = static_cast<std::size_t>(c10::multiply_integers(shape));
  for (const auto& [name, number] : expected.at("restored").items()) {
    Moments& moments = wanted.moments[name];
    if (number.is_null()) continue;
    for (const Json& moment : kind.at("moments"))
      moments[moment.get<std::string>()].assign(size, number.get<float>());
  }
  resume();
  const Contents restored = contents_of(*optimizer, model);
  CHECK(restored.rates == wanted.rates);
  CHECK(restored.moments == wanted.moments);
}

}  // namespace matching
}  // namespace

TEST_CASE("a saved optimizer is matched as the table says") {
  const auto table = nlohmann::json::parse(read_text(TEST_SOURCE_DIR "/fixtures/optimizer_matching.json"));
  REQUIRE_FALSE(table.at("cases").empty());
  for (const nlohmann::json& test : table.at("cases")) {
    DYNAMIC_SECTION(test.at("name").get<std::string>()) { matching::check_case(table, test); }
  }
}

TEST_CASE("all six optimizers resume bit for bit, with every option of every group") {
  torch::manual_seed(0);
  check_resume<optim::SGD, optim::SGDOptions>(
      optim::SGDOptions(0.1).momentum(0.9).nesterov(true).weight_decay(0.01),
      optim::SGDOptions(0.2).momentum(0.5).dampening(0.1));
  check_resume<optim::Adam, optim::AdamOptions>(
      optim::AdamOptions(0.1).betas({0.8, 0.9}).eps(1e-4).weight_decay(0.1),
      optim::AdamOptions(0.2).amsgrad(true));
  check_resume<optim::AdamW, optim::AdamWOptions>(
      optim::AdamWOptions(0.1).betas({0.8, 0.9}).eps(1e-4).weight_decay(0.2),
      optim::AdamWOptions(0.2).amsgrad(true));
  check_resume<optim::Adagrad, optim::AdagradOptions>(
      optim::AdagradOptions(0.1).lr_decay(0.1).initial_accumulator_value(0.3),
      optim::AdagradOptions(0.2).eps(1e-3).weight_decay(0.1));
  check_resume<optim::RMSprop, optim::RMSpropOptions>(
      optim::RMSpropOptions(0.1).alpha(0.8).momentum(0.5).centered(true),
      optim::RMSpropOptions(0.2).eps(1e-3).weight_decay(0.1));
  check_resume<optim::LBFGS, optim::LBFGSOptions>(
      optim::LBFGSOptions(0.1).max_iter(3).max_eval(7).history_size(4).tolerance_grad(1e-9).tolerance_change(
          1e-11),
      {});
  check_resume<optim::LBFGS, optim::LBFGSOptions>(
      optim::LBFGSOptions(0.5).max_iter(2).line_search_fn("strong_wolfe"), {});
}

TEST_CASE("optimizer state is matched by name when both sides have names") {
  auto saved = small_net(), restored = small_net();
  optim::AdamW original(saved->parameters());
  take_step(saved, original);
  std::vector<torch::Tensor> reversed = restored->parameters();
  std::ranges::reverse(reversed);
  optim::AdamW fresh(reversed);
  CHECK_THAT(error_from(ckpt::ErrorCode::mismatch,
                        [&] { save_and_restore(ckpt::state_of(original), ckpt::state_of(fresh)); }),
             ContainsSubstring("it.state.0.exp_avg is float32[8, 4] in the checkpoint"));
  CHECK(fresh.state().empty());
  save_and_restore(ckpt::state_of(original, *saved), ckpt::state_of(fresh, *restored));
  const auto moment = [](optim::AdamW& optimizer, const torch::Tensor& parameter) {
    return static_cast<optim::AdamWParamState&>(*optimizer.state().at(parameter.unsafeGetTensorImpl()))
        .exp_avg();
  };
  for (std::size_t i = 0; i < reversed.size(); ++i)
    CHECK(same_bits(moment(original, saved->parameters()[i]), moment(fresh, restored->parameters()[i])));
}

TEST_CASE("another kind of optimizer is a mismatch") {
  auto net = small_net();
  optim::AdamW adamw(net->parameters());
  optim::Adam adam(net->parameters());
  optim::SGD sgd(net->parameters(), 0.1);
  const auto refusal = [&](optim::Optimizer& into) {
    return error_from(ckpt::ErrorCode::mismatch,
                      [&] { save_and_restore(ckpt::state_of(adamw), ckpt::state_of(into)); });
  };
  CHECK_THAT(refusal(adam), ContainsSubstring("AdamW's in the checkpoint"));
  CHECK_THAT(refusal(sgd), ContainsSubstring("lacks momentum"));
}

TEST_CASE("a fallback replaces all that a damaged checkpoint had restored") {
  const TempDir temp;
  auto net = small_net();
  optim::Adam optimizer(net->parameters());
  ckpt::Manager manager(temp.path, {.log = [](ckpt::LogLevel, std::string_view) {}});
  manager.track("model", ckpt::state_of(net));
  manager.track("optimizer", ckpt::state_of(optimizer));
  const torch::Tensor before = net->parameters()[0].clone();
  manager.save({});
  take_step(net, optimizer);
  manager.save({.step = 1});
  manager.wait();
  const fs::path data = temp / "step-00000001/rank-00000.data";
  flip_bit(data, fs::file_size(data) - 1);
  CHECK(manager.resume().step == 0);
  CHECK(optimizer.state().empty());
  CHECK(same_bits(net->parameters()[0], before));
}

TEST_CASE("a plateau scheduler goes on counting") {
  auto net = small_net();
  optim::SGD first(net->parameters(), 1.0), second(net->parameters(), 1.0);
  using Plateau = optim::ReduceLROnPlateauScheduler;
  Plateau original(first, Plateau::min, 0.5, 2), fresh(second, Plateau::min, 0.5, 2);
  for (const float loss : {1.0F, 2.0F, 2.0F}) original.step(loss);
  save_and_restore(ckpt::state_of(original), ckpt::state_of(fresh));
  fresh.step(2);
  CHECK(second.param_groups()[0].options().get_lr() == 0.5);
}

TEST_CASE("a resume says when saved options replace new ones, and can keep the new ones") {
  const TempDir temp;
  std::vector<std::string> warnings;
  // Trains one more step, in which the scheduler halves the rate. Returns the options that the step had.
  const auto train = [&](const optim::AdamWOptions& options, bool keep_new_options) {
    warnings.clear();
    auto net = small_net();
    optim::AdamW optimizer(net->parameters(), options);
    ckpt::Manager manager(temp.path, {.log = [&](ckpt::LogLevel level, std::string_view text) {
                            if (level == ckpt::LogLevel::warning) warnings.emplace_back(text);
                          }});
    manager.track("optimizer", ckpt::state_of(optimizer));
    ckpt::Progress at = manager.resume({.keep_new_options = keep_new_options});
    auto& live = static_cast<optim::AdamWOptions&>(optimizer.param_groups()[0].options());
    const optim::AdamWOptions resumed = live;
    take_step(net, optimizer);
    live.lr() /= 2;
    at.advance();
    manager.close(at);
    return std::pair(resumed.lr(), resumed.weight_decay());
  };
  const auto old_options = optim::AdamWOptions(1).weight_decay(0.5);
  const auto new_options = optim::AdamWOptions(4).weight_decay(0.25);
  train(old_options, false);
  CHECK(train(old_options, false) == std::pair(0.5, 0.5));
  CHECK(warnings.empty());

  for (const double rate : {0.25, 0.125}) {
    CHECK(train(new_options, false) == std::pair(rate, 0.5));
    REQUIRE(warnings.size() == 1);
    CHECK_THAT(warnings[0], ContainsSubstring("param_groups.0.lr is 1, not 4") &&
                                ContainsSubstring("weight_decay is 0.5, not 0.25") &&
                                ContainsSubstring("keep_new_options"));
  }
  CHECK(train(new_options, true) == std::pair(0.25, 0.25));
  CHECK(warnings.empty());
  CHECK(train(new_options, true) == std::pair(0.125, 0.25));
  CHECK(train(new_options, false) == std::pair(0.0625, 0.25));
  CHECK(warnings.empty());
}

TEST_CASE("with overlap, a version counter gives away an early change, and max_norm is copied at once") {
  const TempDir temp;
  torch::nn::Sequential model(torch::nn::Embedding(torch::nn::EmbeddingOptions(9, 64).max_norm(0.1)),
                              torch::nn::Linear(64, 64));
  torch::optim::AdamW optimizer(model->parameters());
  ckpt::Manager manager(temp.path,
                        {.every = 1, .overlap = true, .log = [](ckpt::LogLevel, std::string_view) {}});
  manager.track("model", ckpt::state_of(model));
  manager.track("optimizer", ckpt::state_of(optimizer));
  ckpt::Progress at = manager.resume();
  const auto step = [&] {
    model->forward(torch::arange(9)).sum().backward();
    manager.before_update();
    optimizer.step();
    at.advance();
    manager.after_step(at);
  };
  step();
  step();
  model->named_parameters()["1.weight"].detach()[0].zero_();
  CHECK_THAT(error_from(ckpt::ErrorCode::invalid_state, step), ContainsSubstring("model.1.weight changed"));
  CHECK(live_steps(temp.path) == Steps{1, 3});
}
