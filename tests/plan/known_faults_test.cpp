// Which jobs are kept from cuDNN and cuBLAS, on GPUs that the tests do not need.
#include "cuda/runtime/known_faults.hpp"

#include "tests/support/test.hpp"

CPU_TEST("known faults: cuDNN takes attention only where it has all the passes") {
  using gpu::cudnn::takes_attention;
  for (const int sm : {80, 86, 89, 90, 100, 103, 110, 120, 121}) {
    INFO("sm_", sm);
    const auto takes = [&](const backend::AttentionKind& kind) { return takes_attention(kind, sm, 91900); };
    CHECK(takes({64, 128, 128, 4, true, false, true}));
    CHECK(takes({64, 256, 256}));
    CHECK_FALSE(takes({64, 264, 64}));
    CHECK_FALSE(takes({64, 64, 64, 65536}));
    CHECK(takes({1, 64, 64}) == (sm < 100));
    CHECK(takes({.queries = 64, .width = 64, .value_width = 64, .has_dropout = true, .has_backward = true}) ==
          (sm < 100 || sm >= 120));
    CHECK(takes({.queries = 64, .width = 256, .value_width = 256, .has_backward = true}) == (sm == 90));
    CHECK(takes({.queries = 64, .width = 64, .value_width = 136, .has_backward = true}) == (sm == 90));
    CHECK(takes({.queries = 64, .width = 192, .value_width = 128, .has_backward = true}) ==
          (sm == 90 || sm / 10 == 10));
  }
  CHECK_FALSE(takes_attention({64, 64, 64}, 75, 91900));
  CHECK_FALSE(takes_attention({64, 64, 64}, 90, 0));
}

CPU_TEST("known faults: each of cuDNN's is avoided in the versions that have it") {
  const auto changes_at = [](int version, bool takes, const backend::AttentionKind& kind, int sm = 100) {
    return gpu::cudnn::takes_attention(kind, sm, version) == takes &&
           gpu::cudnn::takes_attention(kind, sm, version - 1) != takes;
  };
  CHECK(changes_at(91900, false, {1, 64, 64}));
  CHECK(changes_at(92301, false, {64, 128, 256}));
  CHECK(changes_at(92900, true, {64, 128, 256}));
  CHECK(changes_at(92800, false, {.queries = 64, .width = 64, .value_width = 64, .has_bias = true}));
  CHECK(changes_at(91800, true, {.queries = 64, .width = 64, .value_width = 64, .has_backward = true}));
  CHECK(changes_at(92300, true, {.queries = 64, .width = 256, .value_width = 256, .has_backward = true}));
  CHECK(
      changes_at(92000, false, {.queries = 64, .width = 64, .value_width = 64, .has_backward = true, .keys = 192}, 90));
  const backend::AttentionKind drops = {.queries = 64, .width = 64, .value_width = 64, .has_dropout = true};
  CHECK(changes_at(91100, false, drops, 90));
  CHECK(changes_at(91400, true, drops, 90));
}

CPU_TEST("known faults: on sm_12x, cuBLAS gets no batch whose matrices overlap") {
  for (const bool transposed : {false, true}) {
    // Each matrix has 8 lines of 6 elements, which start 10 apart.
    const auto misreads = [&](int64_t batch, int64_t batch_stride, int sm) {
      return gpu::cublas_misreads_batch({{}, transposed, 10, batch_stride}, batch, transposed ? 6 : 8,
                                        transposed ? 8 : 6, sm);
    };
    for (const int64_t batch_stride : {0, 1, 10, 79}) {
      CHECK((misreads(2, batch_stride, 120) && misreads(2, batch_stride, 121)));
      CHECK_FALSE((misreads(1, batch_stride, 120) || misreads(2, batch_stride, 90) || misreads(2, batch_stride, 100)));
    }
    CHECK_FALSE(misreads(2, 80, 120));
  }
}
