#include "adapter/support.hpp"
#include "formats/tree/numbers.hpp"

TEST_CASE("every LibTorch dtype comes back bit for bit") {
  for (int number = 0; number < static_cast<int>(at::ScalarType::Undefined); ++number) {
    const auto type = static_cast<at::ScalarType>(number);
    CAPTURE(type);
    const auto make = [&](double scale) {
      if (at::isQIntType(type)) return torch::quantize_per_tensor(torch::rand({30, 32}), scale, 1, type);
      return torch::randint(256, {30, 32 * static_cast<std::int64_t>(at::elementSize(type))}, torch::kUInt8)
          .view(type);
    };
    torch::Tensor saved = make(0.1), restored = make(0.2);
    save_and_restore(ckpt::state_of(saved), ckpt::state_of(restored));
    CHECK(restored.scalar_type() == type);
    CHECK(std::memcmp(saved.data_ptr(), restored.data_ptr(), saved.storage().nbytes()) == 0);
    if (saved.is_quantized()) CHECK(restored.q_scale() == 0.1);
  }
}

TEST_CASE("we read every small float as LibTorch does") {
  for (const auto type : {at::kHalf, at::kBFloat16, at::kFloat8_e5m2, at::kFloat8_e4m3fn,
                          at::kFloat8_e5m2fnuz, at::kFloat8_e4m3fnuz, at::kFloat8_e8m0fnu}) {
    const bool wide = at::elementSize(type) == 2;
    const torch::Tensor all =
        torch::arange(wide ? 65536 : 256).to(wide ? torch::kInt16 : torch::kUInt8).view(type);
    const torch::Tensor expected = all.to(torch::kFloat64);
    const ckpt::DType dtype = ckpt::view_of(all).dtype;
    int wrong = 0;
    for (std::int64_t i = 0; i < all.numel(); ++i) {
      const std::span bytes(static_cast<const std::byte*>(all.data_ptr()) + i * all.element_size(),
                            all.element_size());
      const double value = expected.data_ptr<double>()[i];
      wrong += ckpt::internal::contains_nan(dtype, bytes) != std::isnan(value) ||
               (!std::isnan(value) && ckpt::internal::read_number(dtype, bytes.data()) != value);
    }
    CAPTURE(type);
    CHECK(wrong == 0);
  }
}

TEST_CASE("transposed, sliced, channels-last, scalar and empty tensors are restored in place") {
  const auto make = [] {
    return Bag({torch::randn({700, 500}).t(), torch::randn({20, 30}).slice(1, 3, 25, 2),
                torch::randn({2, 3, 4, 5}).contiguous(at::MemoryFormat::ChannelsLast), torch::randn({}),
                torch::randn({0, 3}), torch::randn({1, 4}).expand({3, 4})});
  };
  Bag saved = make(), restored = make();
  const void* memory = restored.buffers()[2].data_ptr();
  save_and_restore(ckpt::state_of(saved), ckpt::state_of(restored), GENERATE(true, false));
  CHECK(same_state(saved, restored));
  CHECK(restored.buffers()[2].data_ptr() == memory);
  CHECK(restored.buffers()[2].is_contiguous(at::MemoryFormat::ChannelsLast));
}

TEST_CASE("every name of tied weights loads, ties stay, and two views of one buffer stay apart") {
  const auto make = [](bool tied) {
    const torch::Tensor weight = torch::randn({5, 5}), buffer = torch::randn({10});
    return Bag({weight, tied ? weight : torch::randn({5, 5}), buffer.slice(0, 0, 6), buffer.slice(0, 4, 10),
                weight.t()});
  };
  Bag saved = make(true), tied = make(true), untied = make(false);
  for (Bag* restored : {&tied, &untied}) {
    save_and_restore(ckpt::state_of(saved), ckpt::state_of(*restored));
    CHECK(same_state(saved, *restored));
  }
  CHECK(tied.buffers()[0].data_ptr() == tied.buffers()[1].data_ptr());
  Bag different = make(false);
  CHECK_THAT(error_from(ckpt::ErrorCode::mismatch,
                        [&] { save_and_restore(ckpt::state_of(different), ckpt::state_of(tied)); }),
             ContainsSubstring("it.t1 is tied to it.t0"));
}

TEST_CASE("sparse, per-channel and conjugate tensors come back, and others are refused by name") {
  const auto make = [] {
    return Bag({torch::randn({6, 6}).relu().to_sparse(), torch::randn({4}, torch::kComplexFloat).conj(),
                torch::quantize_per_channel(torch::rand({2, 3}), torch::rand({2}).to(torch::kDouble) + 0.01,
                                            torch::ones({2}, torch::kLong), 0, torch::kQInt8)});
  };
  Bag saved = make(), restored = make();
  save_and_restore(ckpt::state_of(saved), ckpt::state_of(restored));
  CHECK(restored.buffers()[0].to_dense().equal(saved.buffers()[0].to_dense()));
  CHECK(restored.buffers()[1].equal(saved.buffers()[1]));
  CHECK(restored.buffers()[2].dequantize().equal(saved.buffers()[2].dequantize()));
  Bag meta({torch::empty({2}, torch::kMeta)});
  CHECK_THAT(error_from(ckpt::ErrorCode::invalid_argument,
                        [&] { save_and_restore(ckpt::state_of(meta), ckpt::state_of(meta)); }),
             ContainsSubstring("it: t0"));
}

TEST_CASE("an undefined tensor takes what was saved, and a generator goes on where it was") {
  torch::Tensor saved = torch::randn({3}), restored;
  save_and_restore(ckpt::state_of(saved), ckpt::state_of(restored));
  CHECK(same_bits(saved, restored));
  const auto first = at::detail::createCPUGenerator(1), second = at::detail::createCPUGenerator(2);
  at::randn({3}, first);
  save_and_restore(ckpt::state_of(first), ckpt::state_of(second));
  CHECK(at::randn({5}, first).equal(at::randn({5}, second)));
}
