#include <map>
#include <unordered_map>

#include "optimizer_options.hpp"

namespace ckpt {
namespace internal {
namespace {

using Names = std::unordered_map<const void*, std::string>;

const void* identity_of(const at::Tensor& parameter) { return parameter.unsafeGetTensorImpl(); }

// A live parameter, and its number in the checkpoint.
struct Match {
  at::Tensor parameter;
  std::int64_t number;
  std::string label;
};

template <typename Options, typename State>
class OptimizerState final : public TorchState {
  static constexpr bool is_adam =
      std::same_as<State, optim::AdamParamState> || std::same_as<State, optim::AdamWParamState>;
  static constexpr bool is_decoupled = std::same_as<Options, optim::AdamWOptions>;
  static constexpr bool is_per_element = !std::same_as<State, optim::LBFGSParamState>;

 public:
  OptimizerState(optim::Optimizer& optimizer, const torch::nn::Module* model)
      : optimizer_(optimizer), model_(model), initial_(optimizer) {}

  Value capture() override {
    const Names names = parameter_names();
    Map states;
    List groups;
    std::int64_t number = 0;
    for (optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      Map saved = InitialOptions<Options>::encode(options_of(group));
      if (is_adam) saved.set("decoupled_weight_decay", is_decoupled);
      List numbers;
      List labels;
      for (const at::Tensor& parameter : group.params()) {
        if (State* state = state_for(parameter)) states.set(number, capture_state(*state));
        numbers.emplace_back(number++);
        if (!names.empty()) labels.emplace_back(names.at(identity_of(parameter)));
      }
      saved.set("params", std::move(numbers));
      if (!names.empty()) saved.set("param_names", std::move(labels));
      groups.emplace_back(std::move(saved));
    }
    return Map{{"state", std::move(states)},
               {"param_groups", std::move(groups)},
               {InitialOptions<Options>::key, initial_.capture()}};
  }

  std::function<std::optional<std::string>()> watch() override {
    NamedTensors tensors;
    std::int64_t number = 0;
    for (optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        const std::string prefix = "state." + std::to_string(number++) + ".";
        State* state = state_for(parameter);
        if (!state) continue;
        fields(*state, [&]<typename Field>(const char* name, const Field& field) {
          if constexpr (std::same_as<Field, at::Tensor>) tensors.emplace_back(prefix + name, field);
        });
      }
    }
    return watch_versions(std::move(tensors));
  }

  void check(const Value& saved, Check& check) override {
    const List& groups = saved.as<Map>().at("param_groups").as<List>();
    if (groups.size() != optimizer_.param_groups().size()) {
      check.mismatch("param_groups", c10::str("has ", groups.size(), " groups in the checkpoint and ",
                                              optimizer_.param_groups().size(), " here"));
      return;
    }
    for (std::size_t group = 0; group < groups.size(); ++group) {
      if (!check_options(groups[group].as<Map>(), c10::str("param_groups.", group), check)) return;
    }
    const Map& states = saved.as<Map>().at("state").as<Map>();
    for (const Match& match : match_parameters(groups, &check)) {
      if (const Value* state = states.find(match.number)) check_state(state->as<Map>(), match, check);
    }
  }

  void restore(const Value& saved, Loader& loader) override {
    const List& groups = saved.as<Map>().at("param_groups").as<List>();
    initial_.restore(saved.as<Map>(), loader);
    const Map& states = saved.as<Map>().at("state").as<Map>();
    for (const Match& match : match_parameters(groups, nullptr)) {
      void* key = match.parameter.unsafeGetTensorImpl();
      const Value* state = states.find(match.number);
      if (!state) {
        optimizer_.state().erase(key);
        continue;
      }
      if (!state_for(match.parameter)) optimizer_.state()[key] = std::make_unique<State>();
      const FieldDecoder decode{&loader, match.parameter, is_per_element};
      fields(*state_for(match.parameter), [&](const char* name, auto& field) {
        if (const Value* value = state->as<Map>().find(name)) {
          decode(*value, field);
        } else {
          field = std::remove_reference_t<decltype(field)>();
        }
      });
    }
  }

  std::function<void()> mark() override {
    return [this] {
      for (optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
        for (at::Tensor& parameter : group.params()) parameter.mutable_grad().reset();
      }
    };
  }

 private:
  static Options& options_of(optim::OptimizerParamGroup& group) {
    return static_cast<Options&>(group.options());
  }

  State* state_for(const at::Tensor& parameter) const {
    const auto found = optimizer_.state().find(parameter.unsafeGetTensorImpl());
    return found == optimizer_.state().end() ? nullptr : static_cast<State*>(found->second.get());
  }

  static Map capture_state(State& state) {
    Map saved;
    fields(state, [&](const char* name, const auto& field) {
      if (Value value = encode_field(field); !value.is_none()) saved.set(name, std::move(value));
    });
    return saved;
  }

  // Returns the name of each parameter, or no names at all unless the model has every parameter of the
  // optimizer. A tied parameter gets its first name.
  Names parameter_names() const {
    Names names;
    if (!model_) return names;
    for (const auto& item : model_->named_parameters())
      names.try_emplace(identity_of(item.value()), item.key());
    for (const optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        if (!names.contains(identity_of(parameter))) return {};
      }
    }
    return names;
  }

  static bool check_options(const Map& group, const std::string& path, Check& check) {
    std::string missing;
    Options scratch(1.0);
    fields(scratch, [&](const char* name, auto& field) {
      if (const Value* value = group.find(name)) {
        FieldDecoder{}(*value, field);
      } else {
        missing += c10::str(missing.empty() ? "" : ", ", name);
      }
    });
    if (!missing.empty()) check.mismatch(path, "is from another kind of optimizer: it lacks " + missing);
    const Value* decoupled = group.find("decoupled_weight_decay");
    if (is_adam && decoupled && *decoupled != Value(is_decoupled)) {
      check.mismatch(path, is_decoupled ? "is Adam's in the checkpoint and AdamW's here"
                                        : "is AdamW's in the checkpoint and Adam's here");
    }
    if (const Value* maximize = group.find("maximize"); maximize && *maximize == Value(true))
      check.mismatch(path, "has maximize=True in the checkpoint, which LibTorch's optimizers can't do");
    return missing.empty();
  }

  static void check_state(const Map& saved, const Match& match, Check& check) {
    State scratch;
    fields(scratch, [&](const char* name, auto& field) {
      const Value* value = saved.find(name);
      if (!value) return;
      FieldDecoder{}(*value, field);
      if (!is_per_element || !std::same_as<decltype(field), at::Tensor&> || value->is_none()) return;
      const auto* stored = value->get_if<SavedTensor>();
      if (saved_shape(*value) == match.parameter.sizes() &&
          (!stored || stored->dtype == view_of(match.parameter).dtype))
        return;
      check.mismatch(c10::str("state.", match.label, ".", name),
                     c10::str("is ", describe(*value), " in the checkpoint, and its parameter here is ",
                              describe(capture_tensor(match.parameter))));
    });
  }

  std::vector<Match> match_parameters(const List& groups, Check* check) const {
    const Names names = parameter_names();
    const auto mismatch = [&](std::size_t group, const std::string& what) {
      if (check) check->mismatch(c10::str("param_groups.", group), what);
    };
    std::vector<Match> matches;
    for (std::size_t group = 0; group < groups.size(); ++group) {
      const List& numbers = groups[group].as<Map>().at("params").as<List>();
      const Value* labels = groups[group].as<Map>().find("param_names");
      const std::vector<at::Tensor>& parameters = optimizer_.param_groups()[group].params();
      if (names.empty() || !labels || labels->as<List>().size() != numbers.size()) {
        if (numbers.size() != parameters.size()) {
          mismatch(group, c10::str("has ", numbers.size(), " parameters in the checkpoint and ",
                                   parameters.size(), " here"));
          continue;
        }
        for (std::size_t i = 0; i < numbers.size(); ++i)
          matches.push_back({parameters[i], numbers[i].as<std::int64_t>(), describe(numbers[i])});
        continue;
      }
      std::multimap<std::string, std::int64_t> unmatched;
      for (std::size_t i = 0; i < numbers.size(); ++i)
        unmatched.emplace(labels->as<List>()[i].as<std::string>(), numbers[i].as<std::int64_t>());
      for (const at::Tensor& parameter : parameters) {
        const std::string& name = names.at(identity_of(parameter));
        const auto found = unmatched.extract(name);
        if (found) {
          matches.push_back({parameter, found.mapped(), name});
        } else {
          mismatch(group, "has " + name + " here, but not in the checkpoint");
        }
      }
      for (const auto& [name, number] : unmatched)
        mismatch(group, "has " + name + " in the checkpoint, but not here");
    }
    return matches;
  }

  optim::Optimizer& optimizer_;
  const torch::nn::Module* model_;
  InitialOptions<Options> initial_;
};

std::shared_ptr<Stateful> optimizer_state(optim::Optimizer& optimizer, const torch::nn::Module* model) {
  std::shared_ptr<Stateful> state;
  const auto try_as = [&]<typename Kind, typename Options, typename State>() {
    if (dynamic_cast<Kind*>(&optimizer))
      state = std::make_shared<OptimizerState<Options, State>>(optimizer, model);
  };
  try_as.operator()<optim::SGD, optim::SGDOptions, optim::SGDParamState>();
  try_as.operator()<optim::Adam, optim::AdamOptions, optim::AdamParamState>();
  try_as.operator()<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>();
  try_as.operator()<optim::Adagrad, optim::AdagradOptions, optim::AdagradParamState>();
  try_as.operator()<optim::RMSprop, optim::RMSpropOptions, optim::RMSpropParamState>();
  try_as.operator()<optim::LBFGS, optim::LBFGSOptions, optim::LBFGSParamState>();
  if (!state)
    throw Error(ErrorCode::invalid_argument,
                "this optimizer is not one of LibTorch's own; implement ckpt::Stateful for it");
  return state;
}

}  // namespace
}  // namespace internal

std::shared_ptr<Stateful> state_of(torch::optim::Optimizer& optimizer) {
  return internal::optimizer_state(optimizer, nullptr);
}

std::shared_ptr<Stateful> state_of(torch::optim::Optimizer& optimizer, const torch::nn::Module& model) {
  return internal::optimizer_state(optimizer, &model);
}

}  // namespace ckpt
