#pragma once

#include <torch/torch.h>

// The sizes of a GPT-style transformer that predicts bytes.
struct ModelShape {
  std::int64_t context = 64;
  std::int64_t width = 64;
  std::int64_t heads = 4;
  std::int64_t layers = 2;
  double dropout = 0.1;
};

class Block : public torch::nn::Module {
 public:
  explicit Block(const ModelShape& shape)
      : shape_(shape),
        attention_norm_(register_module("attention_norm", torch::nn::LayerNorm(std::vector{shape.width}))),
        attention_in_(register_module("attention_in", torch::nn::Linear(shape.width, 3 * shape.width))),
        attention_out_(register_module("attention_out", torch::nn::Linear(shape.width, shape.width))),
        mlp_norm_(register_module("mlp_norm", torch::nn::LayerNorm(std::vector{shape.width}))),
        mlp_in_(register_module("mlp_in", torch::nn::Linear(shape.width, 4 * shape.width))),
        mlp_out_(register_module("mlp_out", torch::nn::Linear(4 * shape.width, shape.width))) {}

  torch::Tensor forward(torch::Tensor x) {
    const auto qkv = attention_in_(attention_norm_(x))
                         .view({x.size(0), x.size(1), 3, shape_.heads, -1})
                         .permute({2, 0, 3, 1, 4})
                         .unbind();
    const auto attended =
        torch::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0.0, /*is_causal=*/true);
    x = x + drop(attention_out_(attended.transpose(1, 2).flatten(2)));
    return x + drop(mlp_out_(torch::gelu(mlp_in_(mlp_norm_(x)))));
  }

 private:
  torch::Tensor drop(const torch::Tensor& x) const {
    return torch::dropout(x, shape_.dropout, is_training());
  }

  ModelShape shape_;
  torch::nn::LayerNorm attention_norm_;
  torch::nn::Linear attention_in_, attention_out_;
  torch::nn::LayerNorm mlp_norm_;
  torch::nn::Linear mlp_in_, mlp_out_;
};

class Transformer : public torch::nn::Module {
 public:
  explicit Transformer(const ModelShape& shape)
      : bytes_(register_parameter("bytes", 0.02 * torch::randn({256, shape.width}))),
        positions_(register_parameter("positions", 0.02 * torch::randn({shape.context, shape.width}))),
        blocks_(register_module("blocks", torch::nn::Sequential())),
        norm_(register_module("norm", torch::nn::LayerNorm(std::vector{shape.width}))) {
    for (std::int64_t layer = 0; layer < shape.layers; ++layer)
      blocks_->push_back(std::make_shared<Block>(shape));
  }

  // Returns the mean loss of predicting each byte of each row from the bytes before it.
  torch::Tensor loss(const torch::Tensor& rows) {
    const auto hidden = blocks_->forward(torch::embedding(bytes_, rows.slice(1, 0, -1)) + positions_);
    return torch::cross_entropy_loss(torch::linear(norm_(hidden), bytes_).flatten(0, 1),
                                     rows.slice(1, 1).flatten());
  }

 private:
  torch::Tensor bytes_, positions_;
  torch::nn::Sequential blocks_;
  torch::nn::LayerNorm norm_;
};
