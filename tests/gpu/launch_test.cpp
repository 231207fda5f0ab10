// What a step puts on the stream, counted as the nodes of a graph.
#include "tests/norms/table.hpp"
#include "tests/support/kernel_call.hpp"
#include "tests/support/user_stream.hpp"

namespace {

std::size_t launches_of(const std::function<void()>& body) {
  const UserStream stream;
  const gpu::StreamGuard guard(stream.get());
  body();
  cudaGraph_t graph = stream.record(body);
  std::size_t count = 0;
  REQUIRE(cudaGraphGetNodes(graph, nullptr, &count) == cudaSuccess);
  cudaGraphDestroy(graph);
  return count;
}

}  // namespace

GPU_TEST("launches: one for the optimizer, which counts each parameter's steps") {
  for (const int count : {10, CUDART_VERSION >= 12010 ? 288 : 36}) {
    Tensors parameters;
    for (int i = 0; i < count; ++i) {
      parameters.push_back(
          ones(i == 3 ? 3000000 : 1 + 50 * i, {i % 2 == 0 ? DType::f32 : DType::bf16, Device::cuda()}));
      parameters.back().set_grad(parameters.back().clone());
    }
    optim::AdamW optimizer(parameters);
    CHECK(launches_of([&] { optimizer.step(); }) == 1);
    optimizer.step();
    const StateDict state = optimizer.state_dict();
    for (int i = 0; i < count; ++i) CHECK(state.at(fmt::format("{}.step", i)).item<int64_t>() == 2);
  }
}

GPU_TEST("launches: three for clip_grad_norm in a capture of the user's, and one for an average of weights") {
  for (const int count : {10, CUDART_VERSION >= 12010 ? 288 : 36}) {
    Tensors parameters;
    StateDict named;
    for (int i = 0; i < count; ++i) {
      parameters.push_back(ones(1 + 50 * i, {i % 2 == 0 ? DType::f32 : DType::bf16, Device::cuda()}));
      parameters.back().set_grad(parameters.back().clone());
      CHECK(parameters.back().grad().data_ptr() != nullptr);  // so the run before the capture defers no factor
      named[std::to_string(i)] = parameters.back();
    }
    CHECK(launches_of([&] { optim::clip_grad_norm(parameters, 1); }) == 3);
    optim::WeightAverage average(named);
    CHECK(launches_of([&] { average.step(); }) == 1);
  }
}

GPU_TEST("launches: one for each pass of a small linear layer and of its loss, in each precision") {
  nn::Linear layer(512, 10);
  layer.to(Device::cuda());
  Tensor x = randn({256, 512}, kOnGpu).set_requires_grad();
  const Tensor labels = zeros(256, {DType::i64, Device::cuda()});
  for (const DType products : {DType::f32, DType::bf16}) {
    const Autocast autocast(products);
    CHECK(launches_of([&] {
            layer.zero_grad();
            x.zero_grad();
            Tape tape;
            tape.backward(cross_entropy(layer(x), labels));
          }) == 4);
  }
}

GPU_TEST("launches: the kernels run in a user's capture, and allocate nothing") {
  const UserStream stream;
  const gpu::StreamGuard guard(stream.get());
  for (const int64_t width : {100, 70000}) {
    for (const NormCase& c : layouts(DType::bf16, width, 3)) {
      if (!KernelCall::covers(c)) continue;
      INFO(c.text());
      const NormInputs inputs = draw_inputs(c, Device::cuda());
      const KernelCall call(c, inputs);
      reset_peak_memory(Device::cuda());
      cudaGraphExec_t graph = stream.capture([&] {
        call.forward();
        call.backward();
      });
      CHECK(memory_stats(Device::cuda()).peak == memory_stats(Device::cuda()).in_use);
      REQUIRE(cudaGraphLaunch(graph, stream.get()) == cudaSuccess);
      CHECK(identical(call.outputs().all(), run(c, inputs).all()));
      cudaGraphExecDestroy(graph);
    }
  }
}

GPU_TEST("launches: a Graph replays on the caller's stream, and joins the caller's capture") {
  const UserStream stream;
  Tensor total = zeros({}, kOnGpu);
  Graph graph([&] { total.copy_from(total + 1); });
  for (int i = 0; i < 3; ++i) graph();
  const gpu::StreamGuard guard(stream.get());
  stream.stall();
  total.fill(10);
  graph();
  cudaGraphExec_t outer = stream.capture(std::ref(graph));
  REQUIRE(cudaGraphLaunch(outer, stream.get()) == cudaSuccess);
  CHECK(total.item<int>() == 12);
  cudaGraphExecDestroy(outer);
}

GPU_TEST("launches: a Graph whose body waits through CUDA itself is refused, and the library goes on working") {
  Tensor total = zeros({}, kOnGpu);
  Graph graph([&] {
    total.copy_from(total + 1);
    cudaStreamSynchronize(static_cast<cudaStream_t>(gpu::current_stream(Device::cuda())));
  });
  graph();
  CHECK_ERROR(graph(), "such as a wait for the device");
  cudaGetLastError();
  CHECK((total + 1).item<int>() == 2);
}
