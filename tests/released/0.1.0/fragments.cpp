#include "tests/docs/context.hpp"

void fragments() {
{  // docs/training.md
Tensor x = empty({256, 784}, {.device = device}), labels = empty(256, {DType::i64, device});
Tensor last_loss = empty({}, {.device = device});
Graph step([&] {
  optimizer.zero_grad();
  Tape tape;
  const Tensor loss = cross_entropy(model(x), labels);
  tape.backward(loss);
  optimizer.step();
  last_loss.copy_from(loss);
});
for (const Batch& batch : batches) {
  x.copy_from(batch.x);
  labels.copy_from(batch.labels);
  step();
}
}
{  // docs/training.md
const Tensor x = from_blob(x_data, {rows, width}, {DType::bf16, Device::cuda()});
const auto [stats_bytes, workspace_bytes] = kernels::rms_norm_sizes(x, width);
// ... allocate those, and wrap them and the other buffers with from_blob ...
const gpu::StreamGuard guard(stream);  // which may be in a capture
kernels::rms_norm_forward(x, width, weight, y, stats, workspace);
kernels::rms_norm_backward(dy, x, width, weight, stats, {dx, dweight}, workspace);
}
}
