#pragma once

#include <torch/optim.h>

#include "adapter.hpp"

// Each overload of fields() calls `visit` for the options or the per-parameter state of one optimizer, under
// the names that PyTorch gives them.
namespace ckpt::internal {

namespace optim = torch::optim;

#define CKPT_FIELD(name) visit(#name, it.name())

template <typename Options>
  requires std::same_as<Options, optim::AdamOptions> || std::same_as<Options, optim::AdamWOptions>
void fields(Options& it, auto&& visit) {
  CKPT_FIELD(lr);
  CKPT_FIELD(betas);
  CKPT_FIELD(eps);
  CKPT_FIELD(weight_decay);
  CKPT_FIELD(amsgrad);
}

template <typename State>
  requires std::same_as<State, optim::AdamParamState> || std::same_as<State, optim::AdamWParamState>
void fields(State& it, auto&& visit) {
  CKPT_FIELD(step);
  CKPT_FIELD(exp_avg);
  CKPT_FIELD(exp_avg_sq);
  CKPT_FIELD(max_exp_avg_sq);
}

void fields(optim::SGDOptions& it, auto&& visit) {
  CKPT_FIELD(lr);
  CKPT_FIELD(momentum);
  CKPT_FIELD(dampening);
  CKPT_FIELD(weight_decay);
  CKPT_FIELD(nesterov);
}

void fields(optim::SGDParamState& it, auto&& visit) { CKPT_FIELD(momentum_buffer); }

void fields(optim::AdagradOptions& it, auto&& visit) {
  CKPT_FIELD(lr);
  CKPT_FIELD(lr_decay);
  CKPT_FIELD(weight_decay);
  CKPT_FIELD(initial_accumulator_value);
  CKPT_FIELD(eps);
}

void fields(optim::AdagradParamState& it, auto&& visit) {
  CKPT_FIELD(step);
  CKPT_FIELD(sum);
}

void fields(optim::RMSpropOptions& it, auto&& visit) {
  CKPT_FIELD(lr);
  CKPT_FIELD(alpha);
  CKPT_FIELD(eps);
  CKPT_FIELD(weight_decay);
  CKPT_FIELD(momentum);
  CKPT_FIELD(centered);
}

void fields(optim::RMSpropParamState& it, auto&& visit) {
  CKPT_FIELD(step);
  CKPT_FIELD(square_avg);
  CKPT_FIELD(momentum_buffer);
  CKPT_FIELD(grad_avg);
}

void fields(optim::LBFGSOptions& it, auto&& visit) {
  CKPT_FIELD(lr);
  CKPT_FIELD(max_iter);
  CKPT_FIELD(max_eval);
  CKPT_FIELD(tolerance_grad);
  CKPT_FIELD(tolerance_change);
  CKPT_FIELD(history_size);
  CKPT_FIELD(line_search_fn);
}

void fields(optim::LBFGSParamState& it, auto&& visit) {
  CKPT_FIELD(func_evals);
  CKPT_FIELD(n_iter);
  CKPT_FIELD(t);
  CKPT_FIELD(prev_loss);
  CKPT_FIELD(d);
  CKPT_FIELD(H_diag);
  CKPT_FIELD(prev_flat_grad);
  CKPT_FIELD(old_dirs);
  CKPT_FIELD(old_stps);
  CKPT_FIELD(ro);
  CKPT_FIELD(al);
}

#undef CKPT_FIELD

template <PlainValue T>
Value encode_field(const T& field) {
  return Plain<T>::encode(field);
}

inline Value encode_field(const at::Tensor& tensor) { return capture_steady(tensor); }
inline Value encode_field(const std::tuple<double, double>& pair) {
  return Tuple{{std::get<0>(pair), std::get<1>(pair)}};
}

template <typename T>
concept TensorList = std::same_as<typename T::value_type, at::Tensor> && requires(T list) { list.resize(0); };

Value encode_field(const TensorList auto& tensors) {
  List list;
  for (const at::Tensor& tensor : tensors) list.push_back(capture_tensor(tensor));
  return list;
}

template <typename T>
Value encode_field(const std::optional<T>& field) {
  return field ? encode_field(*field) : Value();
}

// Decodes a saved value into one field. Without a loader, it only checks the value and reads no tensor.
struct FieldDecoder {
  Loader* loader = nullptr;
  at::Tensor parameter{};

  // Python keeps step counts, and sometimes the learning rate, in tensors.
  template <PlainValue T>
  void operator()(const Value& saved, T& field) const {
    if constexpr (std::is_arithmetic_v<T>) {
      if (const auto* stored = saved.get_if<SavedTensor>(); stored && stored->shape.empty()) {
        if (!loader) return;
        const Value loaded = loader->load(saved);
        field = static_cast<T>(scalar_of(loaded.as<TensorView>()));
        return;
      }
    }
    field = Plain<T>::decode(saved);
  }

  void operator()(const Value& saved, std::tuple<double, double>& pair) const {
    const List& items = saved.get_if<List>() ? saved.as<List>() : saved.as<Tuple>().items;
    if (items.size() != 2) throw Error(ErrorCode::mismatch, describe(saved) + " is not a pair");
    pair = {Plain<double>::decode(items[0]), Plain<double>::decode(items[1])};
  }

  // A state tensor gets the memory layout of its parameter, as it would from the optimizer itself, because
  // the layout decides which kernels run.
  void operator()(const Value& saved, at::Tensor& tensor) const {
    if (!loader) {
      if (!saved.is_none()) saved_shape(saved);
      return;
    }
    const auto* stored = saved.get_if<SavedTensor>();
    if (!stored || parameter.layout() != at::kStrided || stored->shape != parameter.sizes() ||
        stored->dtype != view_of(parameter).dtype || !tensor_is_per_element) {
      tensor = new_tensor(saved, parameter.device(), *loader);
      return;
    }
    const bool reusable = tensor.defined() && tensor.layout() == at::kStrided &&
                          tensor.device() == parameter.device() && tensor.dtype() == parameter.dtype() &&
                          tensor.sizes() == parameter.sizes();
    if (!reusable) tensor = at::empty_like(parameter.detach());
    loader->read_into(*stored, view_of(tensor));
  }

  void operator()(const Value& saved, TensorList auto& tensors) const {
    tensors.clear();
    for (const Value& item : saved.as<List>()) (*this)(item, tensors.emplace_back());
  }

  template <typename T>
  void operator()(const Value& saved, std::optional<T>& field) const {
    field.reset();
    if (!saved.is_none()) (*this)(saved, field.emplace());
  }

  bool tensor_is_per_element = true;  // false for LBFGS, whose tensors span all parameters
};

}  // namespace ckpt::internal
