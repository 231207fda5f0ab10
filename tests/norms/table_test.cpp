// What the table drives: the reference, gradcheck, and each way of running against the others.
#include "tests/norms/table.hpp"

#include <hwy/targets.h>
#include <omp.h>

#include "tests/support/guards.hpp"

DEVICE_TEST("norms: the table agrees with the reference, between guard bytes") {
  GuardBytes guards(device);
  std::map<DType, Verdict> worst;
  for (const NormCase& c : table()) {
    INFO(c.text());
    const Verdict verdict = verify(c, draw_inputs(c, device));
    CHECK(verdict);
    CHECK(guards.take_damaged() == 0);
    if (c.parameter_dtype) continue;
    for (const auto field : {&Verdict::y, &Verdict::dx, &Verdict::dweight, &Verdict::dbias}) {
      worst[c.dtype].*field = std::max(worst[c.dtype].*field, verdict.*field);
    }
  }
  for (const auto& entry : worst) MESSAGE(fmt::format("{} ", entry.first), entry.second);
}

DEVICE_TEST("norms: the table passes gradcheck") {
  for (const NormCase& c : table()) {
    // A step of 1e-6 is lost in a large mean, and too long for the curve of a group of two or three.
    const bool smooth = c.mean == 0 && c.shape.numel() > 20;
    if (c.dtype != DType::f64 || c.out_dtype || c.residual.value_or(c.dtype) != c.dtype || !smooth) continue;
    INFO(c.text());
    const NormInputs in = draw_inputs(c, device);
    const auto function = [&](const Tensors& t) {
      const AddNormResult result = apply(c, {t[0], t[1], t[2], t[3], in.mask});
      return c.residual ? result.out + result.sum * 0.3 : result.out;
    };
    CHECK(gradcheck(function, {in.x, in.weight, in.bias, in.residual}));
  }
}

GPU_TEST("norms: the CPU and the GPU agree on the table") {
  for (const NormCase& c : table()) {
    INFO(c.text());
    const NormInputs inputs = draw_inputs(c, Device::cuda());
    const NormOutputs on_gpu = run(c, inputs);
    const NormOutputs on_cpu = run(c, inputs.transformed([](const Tensor& t) { return t.to(Device::cpu()); }));
    const Verdict verdict = compare(c, inputs, on_gpu, &on_cpu);
    // A memory-efficient backward pass starts from its own device's rounded y.
    CHECK_MESSAGE((c.memory_efficient ? verdict.y : verdict.worst()) <= 1, verdict);
  }
}

CPU_TEST("norms: every vector target agrees with the reference") {
  for (int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
    hwy::SetSupportedTargetsForTest(targets);
    manual_seed(targets);
    const std::string target = device_name(Device::cpu());
    for (const DType dtype : kFloats) {
      for (const auto& cases : {variants(dtype), layouts(dtype, 2111, 3)}) {
        for (const NormCase& c : cases) CHECK_MESSAGE(verify(c, draw_inputs(c, Device::cpu())), target, c.text());
      }
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

CPU_TEST("norms: the bits do not depend on the number of threads") {
  manual_seed(1);
  const int usual = omp_get_max_threads();
  for (const auto& cases : {layouts(DType::f32, 300, 200), layouts(DType::bf16, 20001, 5)}) {
    for (const NormCase& c : cases) {
      const NormInputs inputs = draw_inputs(c, Device::cpu());
      omp_set_num_threads(1);
      const NormOutputs alone = run(c, inputs);
      for (const int threads : {2, 3}) {
        omp_set_num_threads(threads);
        const NormOutputs together = run(c, inputs);
        omp_set_num_threads(usual);
        CHECK_MESSAGE(identical(together.all(), alone.all()), c.text());
      }
    }
  }
}

DEVICE_TEST("norms: the comparison and the guard bytes can fail") {
  const NormCase c{Kind::layer, {4, 64}};
  const NormInputs inputs = draw_inputs(c, device);
  for (const auto result : {&NormOutputs::y, &NormOutputs::dx, &NormOutputs::dweight, &NormOutputs::dbias}) {
    for (const double factor : {1.0001, kNan}) {
      NormOutputs outputs = run(c, inputs);
      outputs.*result = outputs.*result * factor;
      CHECK_FALSE(compare(c, inputs, outputs));
    }
  }
  if (std::getenv("NORMA_NO_CACHE") != nullptr) return;
  GuardBytes guards(device);
  {
    const Tensor ten = empty(10, {.device = device});
    CHECK(std::isnan(values(ten)[9]));
    from_blob(ten.data_ptr(), 11, ten.options()).fill(0);
  }
  CHECK(guards.take_damaged() == 1);
}
