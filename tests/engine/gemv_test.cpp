// Products of a 16-bit matrix with a few vectors.
#include "tests/support/guards.hpp"
#include "tests/support/test.hpp"

namespace {

/// Whole numbers from -2 to 2, whose sums are exact. The rows have gaps, and start at an odd address.
Tensor gapped_matrix(int64_t rows, int64_t columns, bool transposed, const TensorOptions& options) {
  if (transposed) return gapped_matrix(columns, rows, false, options).transpose(0, 1);
  const Tensor whole = (rand({rows, columns + 3}) * 5).to(DType::i32) - 2;
  return whole.to(options.dtype).to(options.device).slice(1, 1, columns + 1);
}

}  // namespace

DEVICE_TEST("gemv: is exact in each layout, with few rows or few columns") {
  const GuardBytes guards(device);
  const std::vector<std::array<int64_t, 3>> sizes = {{1, 32, 1}, {1, 301, 333}, {2, 64, 64},
                                                     {3, 37, 7}, {8, 130, 41},  {2, 16500, 9}};
  for (const DType dtype : {DType::bf16, DType::f16}) {
    for (const std::array<int64_t, 3>& size : sizes) {
      for (int layout = 0; layout < 8; ++layout) {
        const int64_t m = size[layout / 4], n = size[1 - layout / 4], k = size[2];
        INFO(dtype, " ", Shape(m, n, k), ", layout ", layout);
        const Tensor x = gapped_matrix(m, k, layout % 2 == 1, {dtype, device});
        const Tensor weight = gapped_matrix(n, k, layout / 2 % 2 == 1, x.options());
        const Tensor bias = gapped_matrix(1, n, false, x.options()).reshape(n);
        const Tensor expected = linear(x.to(DType::f64), weight.to(DType::f64), bias.to(DType::f64));
        CHECK(identical(linear(x, weight, bias), expected.to(dtype)));
      }
    }
  }
}

CPU_TEST("gemv: takes batches, keeps NaN and infinity in their places, and makes no copy of the matrix") {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const Tensor few = gapped_matrix(6, 40, false, {dtype}).reshape({3, 2, 40});
    const Tensor many = gapped_matrix(120, 50, false, {dtype}).reshape({3, 40, 50});
    CHECK(identical(matmul(few, many), matmul(few.to(DType::f64), many.to(DType::f64)).to(dtype)));

    const Tensor x = ones({3, 512}, {dtype}), matrix = zeros({512, 512}, {dtype});
    matrix.slice(0, 0, 1).slice(1, 0, 1).fill(kNan);
    matrix.slice(0, 511, 512).slice(1, 511, 512).fill(kInf);
    const Tensor expected = matmul(x.to(DType::f32), matrix.to(DType::f32)).to(dtype);
    const int64_t before = memory_stats(Device::cpu()).in_use;
    reset_peak_memory(Device::cpu());
    CHECK(identical(matmul(x, matrix), expected));
    CHECK(identical(linear(x, matrix), expected));
    const std::string name = device_name(Device::cpu());
    if (name.starts_with("AVX")) CHECK(memory_stats(Device::cpu()).peak - before < 512 * 512);
  }
}
