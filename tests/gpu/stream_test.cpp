#include <cuda.h>

#include <latch>

#include "cuda/runtime/library.hpp"
#include "tests/norms/table.hpp"
#include "tests/support/kernel_call.hpp"
#include "tests/support/user_stream.hpp"

namespace {

/// Calls a function of CUDA's driver, and requires that it succeeds.
#define DRIVER(name, ...) \
  REQUIRE(gpu::Library("test", "libcuda.so.1", "").find<decltype(name)>(#name)(__VA_ARGS__) == CUDA_SUCCESS)

/// Reads a tensor in its destructor, and ends the program if that goes wrong.
struct LateReader {
  Tensor value = full({}, 7, kOnGpu);
  ~LateReader() {  // NOLINT(bugprone-exception-escape): an exception should end the tests too
    const gpu::StreamGuard guard(cudaStreamLegacy);
    if ((value + 1).item<int>() != 8) std::abort();
  }
};

}  // namespace

GPU_TEST("streams: forward and backward stay on a user's stream, and in a user's graph") {
  const UserStream stream;
  for (const int64_t width : {100, 40000}) {
    for (const NormCase& c : layouts(DType::bf16, width, 3)) {
      INFO(c.text());
      const gpu::StreamGuard guard(stream.get());
      CHECK(gpu::current_stream(Device::cuda()) == stream.get());
      NormInputs inputs = draw_inputs(c, Device::cuda());
      NormOutputs replayed;
      cudaGraphExec_t graph = stream.capture([&] { replayed = run(c, inputs); });
      for (int replay = 0; replay < 2; ++replay) {
        inputs.x.copy_from(randn(c.shape, kOnGpu));
        REQUIRE(cudaGraphLaunch(graph, stream.get()) == cudaSuccess);
        CHECK(identical(replayed.all(), run(c, inputs).all()));
      }
      cudaGraphExecDestroy(graph);
    }
  }
}

GPU_TEST("streams: an unordered guard waits for no other stream, and reports what an earlier kernel found") {
  const UserStream busy;
  const UserStream stream;
  const NormCase c = {.shape = {8, 64}, .memory_efficient = true};
  NormInputs inputs = draw_inputs(c, Device::cuda());
  inputs.weight.fill(0);
  const KernelCall call(
      c, inputs.transformed([](const Tensor& t) { return from_blob(t.data_ptr(), t.shape(), t.options()); }));
  call.forward();  // which loads the kernel, and that may wait for the device
  synchronize(Device::cuda());

  std::latch released(1);
  const auto wait = [](void* latch) { static_cast<std::latch*>(latch)->wait(); };
  {
    const gpu::StreamGuard outer(busy.get());
    REQUIRE(cudaLaunchHostFunc(busy.get(), wait, &released) == cudaSuccess);
    const gpu::StreamGuard guard(stream.get(), gpu::StreamGuard::Unordered{});
    CHECK(gpu::current_stream(Device::cuda()) == stream.get());
    CHECK(cudaStreamQuery(stream.get()) == cudaSuccess);
    released.count_down();
    call.backward();
  }
  REQUIRE(cudaDeviceSynchronize() == cudaSuccess);
  CHECK_ERROR(gpu::StreamGuard(stream.get(), gpu::StreamGuard::Unordered{}), "memory_efficient");
}

GPU_TEST("streams: a guard orders its stream after the work before it, and before the work after it") {
  const UserStream first;
  const UserStream second;
  Tensor x = zeros(1000, kOnGpu);
  {
    const gpu::StreamGuard outer(first.get());
    first.stall();
    x.fill(1);
    const gpu::StreamGuard inner(second.get());
    x.copy_from(x + 1);
  }
  CHECK(values(x) == Values(1000, 2));
}

GPU_TEST("streams: a block that another stream still reads is not reused too early") {
  const UserStream stream;
  Tensor source = full(54321, 1, kOnGpu);
  const gpu::StreamGuard guard(stream.get());
  stream.stall();
  const Tensor copy = source.clone();
  source = {};
  std::thread([] { (void)full(54321, 2, kOnGpu); }).join();
  CHECK(values(copy) == Values(54321, 1));
}

GPU_TEST("streams: a graph's blocks stay reserved while it can run") {
  const UserStream stream;
  const gpu::StreamGuard guard(stream.get());
  Tensor input = full(12345, 3, kOnGpu);
  Tensor result;
  cudaGraphExec_t graph = stream.capture([&] { result = (input + 1) * 2; });
  input = {};
  empty_cache(Device::cuda());
  const Tensors others = {full(12345, 7, kOnGpu), full(12345, 7, kOnGpu)};
  REQUIRE(cudaGraphLaunch(graph, stream.get()) == cudaSuccess);
  CHECK(values(result) == Values(12345, 8));
  for (const Tensor& other : others) CHECK(values(other) == Values(12345, 7));
  cudaGraphExecDestroy(graph);
}

GPU_TEST("streams: a wait or a copy from the host inside a capture is refused, and the capture goes on") {
  const UserStream stream;
  const gpu::StreamGuard guard(stream.get());
  const Tensor x = ones(4, kOnGpu);
  cudaGraphExecDestroy(stream.capture([&] {
    CHECK_ERROR(values(x + 1), "graph capture: got a copy to the host");
    CHECK_ERROR(ones(4).to(Device::cuda()), "graph capture: got a copy from the host");
  }));
  CHECK(values(x + 1) == Values(4, 2));
}

GPU_TEST("streams: borrowed memory waits for the default stream, in a Graph too") {
  Tensor owner = zeros(1000, {DType::u8, Device::cuda()}), total = zeros({}, {DType::i64, Device::cuda()});
  const Tensor borrowed = from_blob(owner.data_ptr(), owner.shape(), owner.options());
  Graph graph([&] { total.copy_from(sum(borrowed)); });
  synchronize(Device::cuda());
  for (int call = 1; call <= 4; ++call) {
    UserStream::stall(cudaStreamLegacy);
    REQUIRE(cudaMemsetAsync(owner.data_ptr(), call, 1000, cudaStreamLegacy) == cudaSuccess);
    graph();
    CHECK(total.item<int>() == 1000 * call);
  }
}

GPU_TEST("streams: threads that each guard cudaStreamPerThread keep their blocks apart") {
  std::latch guarded(1), freed(1), written(1);
  empty_cache(Device::cuda());
  std::thread other([&] {
    const gpu::StreamGuard guard(cudaStreamPerThread);
    guarded.count_down();
    freed.wait();
    const Tensor twos = full(654321, 2, kOnGpu);
    synchronize(Device::cuda());
    written.count_down();
  });
  guarded.wait();
  const gpu::StreamGuard guard(cudaStreamPerThread);
  Tensor source = full(654321, 1, kOnGpu), kept = source.clone();
  synchronize(Device::cuda());
  UserStream::stall(cudaStreamPerThread);
  kept.copy_from(source);
  source = {};
  freed.count_down();
  written.wait();
  CHECK(max(kept).item<int>() == 1);
  other.join();
}

#if CUDA_VERSION >= 12050
GPU_TEST("streams: the norms run on a green context that has a few of the SMs") {
  synchronize(Device::cuda());
  CUdevResource all{}, part{};
  CUdevResourceDesc description = nullptr;
  CUgreenCtx green = nullptr;
  CUstream stream = nullptr;
  unsigned groups = 1;
  DRIVER(cuDeviceGetDevResource, 0, &all, CU_DEV_RESOURCE_TYPE_SM);
  DRIVER(cuDevSmResourceSplitByCount, &part, &groups, &all, nullptr, 0, 16);
  DRIVER(cuDevResourceGenerateDesc, &description, &part, 1);
  DRIVER(cuGreenCtxCreate, &green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM);
  DRIVER(cuGreenCtxStreamCreate, &stream, green, CU_STREAM_NON_BLOCKING, 0);
  for (const int64_t width : {4096, 12288, 40000}) {
    const NormCase c{Kind::layer, {300, width}, 1, DType::f32};
    const NormInputs inputs = draw_inputs(c, Device::cuda());
    // Its workspace is sized outside the green context.
    KernelCall call(c, inputs);
    const gpu::StreamGuard guard(stream);
    CHECK_MESSAGE(verify(c, inputs), c.text());
    call.forward();
    call.backward();
    CHECK(identical(call.outputs().all(), run(c, inputs).all()));
  }
}
#endif

GPU_TEST("streams: a Graph keeps the priority of each stream that it was captured on") {
  int lowest = 0, highest = 0, captured = 0;
  cudaStream_t stream = nullptr;
  REQUIRE(cudaDeviceGetStreamPriorityRange(&lowest, &highest) == cudaSuccess);
  REQUIRE(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest) == cudaSuccess);
  const std::shared_ptr<CUstream_st> owner(stream, cudaStreamDestroy);
  const gpu::StreamGuard guard(stream);
  Tensor total = zeros({}, kOnGpu);
  Graph graph([&] {
    total.copy_from(total + 1);
    cudaStreamGetPriority(static_cast<cudaStream_t>(gpu::current_stream(Device::cuda())), &captured);
  });
  for (int call = 0; call < 3; ++call) graph();
  CHECK(captured == highest);
  CHECK(total.item<int>() == 3);
}

GPU_TEST("streams: destructors can use the GPU while a thread or the program ends") {
  static const LateReader at_exit;
  std::thread([] {
    thread_local const LateReader at_threads_end;
    const gpu::StreamGuard guard(cudaStreamLegacy);
    CHECK(at_threads_end.value.item<int>() == 7);
  }).join();
  CHECK(at_exit.value.item<int>() == 7);
}

TEST_CASE("streams: tensors on a GPU that is not the current one run on theirs" * doctest::test_suite("gpu") *
          doctest::skip(gpu::device_count() < 2)) {
  for (const NormCase& c : layouts(DType::f32, 3000, 3)) CHECK(verify(c, draw_inputs(c, Device::cuda(1))));
  int current = -1;
  REQUIRE(cudaGetDevice(&current) == cudaSuccess);
  CHECK(current == 0);
}
