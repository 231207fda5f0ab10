// LayerNorm's forward pass in four steps, from a thread for each row to a row that several blocks share:
//
//   y = (x - mean) * r * weight + bias, where r = 1 / sqrt(variance + eps), for each row of a matrix of floats.
//
// Each step is checked against norma::layer_norm, and is timed beside Norma's kernel and a copy of the same bytes.
// docs/internals/reductions.md explains what each step gains.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cuda/atomic>
#include <functional>
#include <norma/norma.hpp>
#include <stdexcept>

namespace {

constexpr float kEps = 1e-5F;
constexpr int kWarpSize = 32, kThreads = 512, kWarps = kThreads / kWarpSize;

/// Every array starts at a multiple of 16 bytes, the width is a multiple of 4, and rows * width fits an int.
struct Problem {
  const float *x, *weight, *bias;
  float* y;
  int rows, width;
};

// Step 1: a thread for each row. The lanes of a warp read addresses that are a row apart, so no access is coalesced.

__global__ void thread_per_row(Problem p) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= p.rows) return;
  const float* x = p.x + row * p.width;
  float* y = p.y + row * p.width;

  double sum = 0, squares = 0;  // one float would lose the late terms of a wide row
  for (int i = 0; i < p.width; ++i) sum += x[i];
  const float mean = sum / p.width;
  for (int i = 0; i < p.width; ++i) squares += (x[i] - mean) * (x[i] - mean);
  const float r = rsqrtf(squares / p.width + kEps);
  for (int i = 0; i < p.width; ++i) y[i] = (x[i] - mean) * r * p.weight[i] + p.bias[i];
}

// Step 2: a warp for each row. Neighbouring lanes read neighbouring elements, but x is still read three times.

/// Every lane gets the sum.
__device__ float warp_sum(float value) {
  for (int distance = 1; distance < kWarpSize; distance *= 2) value += __shfl_xor_sync(0xffffffffU, value, distance);
  return value;
}

__global__ void warp_per_row(Problem p) {
  const int row = blockIdx.x * kWarps + threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  if (row >= p.rows) return;
  const float* x = p.x + row * p.width;
  float* y = p.y + row * p.width;

  float sum = 0, squares = 0;
  for (int i = lane; i < p.width; i += kWarpSize) sum += x[i];
  const float mean = warp_sum(sum) / p.width;
  for (int i = lane; i < p.width; i += kWarpSize) squares += (x[i] - mean) * (x[i] - mean);
  const float r = rsqrtf(warp_sum(squares) / p.width + kEps);
  for (int i = lane; i < p.width; i += kWarpSize) y[i] = (x[i] - mean) * r * p.weight[i] + p.bias[i];
}

// Step 3: a block for each row. It reads the row once, in packs of 16 bytes, and keeps it in registers.

constexpr int kPacks = 4;                          // of four floats, for each thread
constexpr int kSliceSize = kThreads * kPacks * 4;  // the floats that a block can keep

/// Every thread of the block gets the sum.
__device__ float block_sum(float value) {
  __shared__ float warp_sums[kWarps];
  const int lane = threadIdx.x % kWarpSize;
  value = warp_sum(value);
  __syncthreads();  // the call before this one may still be reading warp_sums
  if (lane == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return warp_sum(lane < kWarps ? warp_sums[lane] : 0);
}

struct alignas(8) Moments {
  float mean, squares;  // squares is the sum of (x - mean)^2
};

/// One thread's share of up to kSliceSize columns of a row, which start at `first`. Every loop is unrolled, since an
/// array can stay in registers only if its indices are constants.
struct Slice {
  int row, first, size;
  float4 packs[kPacks];

  __device__ int column(int k) const { return first + 4 * (k * kThreads + threadIdx.x); }
  __device__ bool has(int k) const { return column(k) < first + size; }
  __device__ static float4 pack_at(const float* address) { return *reinterpret_cast<const float4*>(address); }

  /// All loads are in flight before the first value is used.
  __device__ void load(const Problem& p) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) packs[k] = has(k) ? pack_at(p.x + row * p.width + column(k)) : float4{};
  }

  __device__ Moments moments() const {
    float sum = 0, squares = 0;
#pragma unroll
    for (const float4 x : packs) sum += (x.x + x.y) + (x.z + x.w);
    const float mean = block_sum(sum) / size;
    const auto square = [&](float x) { return (x - mean) * (x - mean); };
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (has(k)) squares += square(packs[k].x) + square(packs[k].y) + square(packs[k].z) + square(packs[k].w);
    }
    return {mean, block_sum(squares)};
  }

  __device__ void store(const Problem& p, Moments of_row) const {
    const float r = rsqrtf(of_row.squares / p.width + kEps);
    const auto y = [&](float x, float weight, float bias) { return (x - of_row.mean) * r * weight + bias; };
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (!has(k)) continue;
      const float4 x = packs[k], w = pack_at(p.weight + column(k)), b = pack_at(p.bias + column(k));
      *reinterpret_cast<float4*>(p.y + row * p.width + column(k)) = {y(x.x, w.x, b.x), y(x.y, w.y, b.y),
                                                                     y(x.z, w.z, b.z), y(x.w, w.w, b.w)};
    }
  }
};

__global__ void __launch_bounds__(kThreads) block_per_row(Problem p) {
  Slice slice{.row = static_cast<int>(blockIdx.x), .first = 0, .size = p.width};
  slice.load(p);
  slice.store(p, slice.moments());
}

// Step 4: several blocks for each row. Each keeps one slice, and they exchange the slices' moments through L2.

/// The exchange starts with these bits in every word. They are a NaN that a GPU's arithmetic never returns.
constexpr unsigned kNotSent = 0xffffffffU;

/// gridDim.x blocks share a row. They wait for each other, so all must be resident: the launch is cooperative.
__global__ void __launch_bounds__(kThreads) blocks_per_row(Problem p, Moments* exchange) {
  using Slot = cuda::atomic_ref<Moments, cuda::thread_scope_device>;
  const auto size_of = [&](int index) { return min(kSliceSize, p.width - index * kSliceSize); };

  for (int row = blockIdx.y; row < p.rows; row += gridDim.y) {
    Slice slice{.row = row, .first = static_cast<int>(blockIdx.x) * kSliceSize, .size = size_of(blockIdx.x)};
    slice.load(p);
    const Moments own = slice.moments();

    // Thread i waits for slice i. The value is its own signal, so no fence is needed.
    Moments* slots = exchange + row * gridDim.x;
    if (threadIdx.x == 0) Slot(slots[blockIdx.x]).store(own, cuda::memory_order_relaxed);
    Moments part{};
    int count = 0;
    if (threadIdx.x < gridDim.x) {
      count = size_of(threadIdx.x);
      do {
        part = Slot(slots[threadIdx.x]).load(cuda::memory_order_relaxed);
      } while (__float_as_uint(part.squares) == kNotSent);
    }

    // A slice's squares are around its own mean. Around the row's mean, they are larger by count * distance^2.
    const float mean = block_sum(count * part.mean) / p.width;
    const float distance = part.mean - mean;
    slice.store(p, {mean, block_sum(part.squares + count * distance * distance)});
  }
}

/// The yardstick, which reads x and writes y and does nothing else.
__global__ void copy(Problem p) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < p.rows * p.width / 4) reinterpret_cast<float4*>(p.y)[i] = reinterpret_cast<const float4*>(p.x)[i];
}

// The rest launches, checks and times the kernels.

using Launch = std::function<void()>;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

int ceil_div(int a, int b) { return (a + b - 1) / b; }

/// How many blocks of step 4 can be resident at once.
int resident_blocks() {
  int sm_count = 0, per_sm = 0;
  check(cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, 0));
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, blocks_per_row, kThreads, 0));
  return sm_count * per_sm;
}

/// The time of one call in microseconds, as the median of several batches.
float time_of(const Launch& launch, cudaStream_t stream) {
  constexpr int kCalls = 4;
  std::array<float, 5> milliseconds{};
  cudaEvent_t start = nullptr, stop = nullptr;
  check(cudaEventCreate(&start));
  check(cudaEventCreate(&stop));
  for (float& elapsed : milliseconds) {
    launch();  // keeps the GPU busy while the host enqueues the batch
    check(cudaEventRecord(start, stream));
    for (int i = 0; i < kCalls; ++i) launch();
    check(cudaEventRecord(stop, stream));
    check(cudaEventSynchronize(stop));
    check(cudaEventElapsedTime(&elapsed, start, stop));
  }
  check(cudaEventDestroy(start));
  check(cudaEventDestroy(stop));
  std::sort(milliseconds.begin(), milliseconds.end());
  return 1000 * milliseconds[milliseconds.size() / 2] / kCalls;
}

/// Prints a table for one shape, and returns whether every result was right.
bool compare_steps(int rows, int width) {
  using namespace norma;
  const TensorOptions floats{DType::f32, Device::cuda()};
  const auto stream = static_cast<cudaStream_t>(gpu::current_stream(floats.device));
  // Each row has its own mean, and so has each slice of a row, so that a wrong merge shows.
  const Tensor x = randn({rows, width}, floats) + rand({rows, 1}, floats) + arange(width, floats) * (2.0 / width);
  const Tensor weight = rand({width}, floats) + 0.5, bias = rand({width}, floats) - 0.5;
  const Tensor normalised = layer_norm(x, width, weight, bias, {.eps = kEps});
  Tensor y = empty(x.shape(), floats);
  const auto data = [](const Tensor& tensor) { return static_cast<float*>(tensor.data_ptr()); };
  Problem p{data(x), data(weight), data(bias), data(y), rows, width};

  // The copy runs first, and a kernel's share is the copy's time divided by its own.
  bool all_right = true;
  float copy_time = 0;
  const auto report = [&](const char* name, const Tensor& expected, const Launch& launch) {
    y.fill(NAN);  // an element that is not written makes the error NaN
    launch();
    check(cudaGetLastError());
    const float error = max(abs(y - expected) / (1 + abs(expected))).item<float>();
    const bool right = error <= 1e-5F;
    const float time = time_of(launch, stream);
    if (copy_time == 0) copy_time = time;
    std::printf("  %-32s %10.1f %14.3f %9.1e%s\n", name, time, copy_time / time, error, right ? "" : "  WRONG");
    all_right &= right;
  };

  std::printf("\n%d rows of %d floats\n  %-32s %10s %14s %9s\n", rows, width, "", "time in us", "share of copy",
              "error");
  report("a copy", x, [&] { copy<<<ceil_div(rows * width / 4, kThreads), kThreads, 0, stream>>>(p); });
  report("1. a thread for each row", normalised,
         [&] { thread_per_row<<<ceil_div(rows, kWarpSize), kWarpSize, 0, stream>>>(p); });
  report("2. a warp for each row", normalised,
         [&] { warp_per_row<<<ceil_div(rows, kWarps), kThreads, 0, stream>>>(p); });

  const int slices = ceil_div(width, kSliceSize), rows_at_once = std::min(rows, resident_blocks() / slices);
  if (slices == 1) {
    report("3. a block for each row", normalised, [&] { block_per_row<<<rows, kThreads, 0, stream>>>(p); });
  } else {
    std::printf("  3. cannot run, since a block keeps at most %d floats\n", kSliceSize);
  }
  if (slices <= kThreads && rows_at_once > 0) {
    const Tensor exchange = empty({rows, slices, 2}, floats);
    void* slots = exchange.data_ptr();
    void* arguments[] = {&p, &slots};
    report("4. several blocks for each row", normalised, [&] {
      check(cudaMemsetAsync(slots, kNotSent & 0xff, sizeof(Moments) * rows * slices, stream));
      check(cudaLaunchCooperativeKernel(blocks_per_row, dim3(slices, rows_at_once), kThreads, arguments, 0, stream));
    });
  } else {
    std::printf("  4. cannot run, since %d blocks are too many for one row on this GPU\n", slices);
  }

  const Tensor workspace = empty({kernels::layer_norm_sizes(x, width).workspace}, {DType::u8, floats.device});
  report("Norma", normalised,
         [&] { kernels::layer_norm_forward(x, width, weight, bias, y, {}, workspace, {.eps = kEps}); });
  return all_right;
}

}  // namespace

int main() try {
  if (norma::gpu::device_count() == 0) return std::puts("this example needs a GPU"), 77;
  std::puts(norma::device_name(norma::Device::cuda()).c_str());
  norma::manual_seed(1);
  // In both shapes x has 128 MiB, which is more than an H100's L2 cache holds.
  const bool many_rows_right = compare_steps(4096, 8192);
  const bool wide_rows_right = compare_steps(64, 524288);
  return many_rows_right && wide_rows_right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "norma-layer-norm-steps: %s\n", error.what());
  return 1;
}
