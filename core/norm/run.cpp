// The one place where a norm's tensors become a job.
#include <forward_list>
#include <limits>
#include <norma/create.hpp>

#include "core/norm/call.hpp"
#include "core/tensor/fingerprint.hpp"
#include "core/tensor/layout.hpp"
#include "core/tensor/map.hpp"

namespace norma::detail {
namespace {

using backend::JobRole;
using backend::NormJob;
using backend::RowSteps;
using backend::wide_dtype;

/// What a job needs of a tensor's memory.
enum class Need {
  nothing,     // not even a dtype
  contiguous,  // at any address
  aligned,     // dense in the job's layout, and aligned
  rows,        // that, or rows of packs
};

/// Gives a job each tensor as it needs it, or else a temporary in its place. A dtype is by default the tensor's own.
class Staging {
 public:
  explicit Staging(Layout job_layout) : job_layout_(job_layout) {}

  const Tensor& read(const Tensor& tensor, Need need, std::optional<DType> dtype = {}) {
    return is_free(tensor, need) ? tensor : stage(tensor, need, dtype, true, false);
  }
  const Tensor& write(const Tensor& tensor, Need need, std::optional<DType> dtype = {}) {
    return is_free(tensor, need) ? tensor : stage(tensor, need, dtype, false, true);
  }
  const Tensor& update(const Tensor& tensor, Need need) {
    return is_free(tensor, need) ? tensor : stage(tensor, need, {}, true, true);
  }

  const Tensor& keep(const Tensor& tensor, const Tensor& target = {}) {
    return temporaries_.emplace_front(tensor, target).first;
  }

  /// Copies what the job has written to temporaries to its place.
  void deliver() const {
    for (const auto& [temporary, target] : temporaries_) {
      if (target.defined()) map_into(target.impl(), MapOp::copy, temporary.dtype(), {temporary});
    }
  }

 private:
  static bool is_free(const Tensor& tensor, Need need) { return !tensor.defined() || need == Need::nothing; }
  const Tensor& stage(const Tensor& tensor, Need need, std::optional<DType> dtype, bool is_read, bool is_written) {
    const Layout layout = need == Need::contiguous ? Layout::row_major : job_layout_;
    const bool suits = (has_layout(tensor, layout) && (need == Need::contiguous || is_aligned(tensor))) ||
                       (need == Need::rows && has_rows_of_packs(tensor));
    if (suits && (!dtype || dtype == tensor.dtype())) return tensor;
    const TensorOptions options = {dtype.value_or(tensor.dtype()), tensor.device()};
    const Tensor temporary = is_read ? copy_in(layout, tensor, options) : empty_in(layout, tensor.shape(), options);
    return keep(temporary, is_written ? tensor : Tensor());
  }

  Layout job_layout_;
  std::forward_list<std::pair<Tensor, Tensor>> temporaries_;
};

/// Whether a 16-bit x joins an f32 residual for a result of x's dtype, as in mixed precision.
bool has_narrow_branch(const NormCall& call) {
  const Tensor &x = call.in[Role::x], &residual = call.in[Role::residual];
  return call.may_round && residual.defined() && size_of(x.dtype()) == 2 && x.dtype() == call.out_dtype;
}

void point_forward(NormJob& job, const NormCall& call, const NormPass& pass, Staging& staging, bool mixes) {
  const Tensor &x = call.in[Role::x], &residual = call.in[Role::residual];
  // The kernels add an x and a residual of their own dtype. Any other sum is made first, and normalised as it is.
  const DType x_dtype = mixes && has_narrow_branch(call) ? x.dtype() : job.x_dtype;
  const bool adds_first = residual.defined() && (x.dtype() != x_dtype || residual.dtype() != job.x_dtype);
  if (adds_first) {
    const bool is_exact = job.x_dtype == DType::f32 && residual.dtype() == DType::f32;  // f32 then rounds only once
    map_into(pass.sum.impl(), MapOp::add, is_exact ? DType::f32 : DType::f64, {x, residual});
  } else if (residual.defined()) {
    job.tensors[JobRole::residual] = array_of(staging.read(residual, Need::aligned));
    job.tensors[JobRole::sum] = array_of(staging.write(pass.sum, Need::aligned));
  }
  job.tensors[job.input()] = array_of(staging.read(adds_first ? pass.sum : x, Need::aligned, x_dtype));
  job.tensors[JobRole::addend] = array_of(staging.read(pass.addend, Need::aligned));
  job.relu |= pass.then_relu;
  job.tensors[JobRole::y] = array_of(staging.write(pass.y, Need::aligned, job.y_dtype));
  if (!updates_state(call, call.in[Role::running_mean])) return;
  const auto updated = [&](int role) {
    if (call.in[role].defined()) ++call.in[role].impl().storage->version;
    return array_of(staging.update(call.in[role], Need::contiguous));
  };
  job.moments = {updated(Role::running_mean), updated(Role::running_var), true, call.momentum,
                 updated(Role::counter).as<int64_t>()};
}

void point_backward(NormJob& job, const NormCall& call, const NormPass& pass, Staging& staging) {
  const Tensor& dx = pass.grads[pass.grads[Role::residual].defined() ? Role::residual : Role::x];
  job.from_output = call.memory_efficient;
  job.through_gelu = pass.through_gelu;
  auto& tensors = job.tensors;
  tensors[JobRole::sum] =
      array_of(staging.read(pass.source, Need::aligned, job.from_output ? job.y_dtype : job.x_dtype));
  tensors[JobRole::dy] = array_of(staging.read(pass.dy, Need::aligned, job.y_dtype));
  tensors[JobRole::dsum] = array_of(staging.read(pass.dsum, Need::aligned, job.x_dtype));
  tensors[JobRole::dx] = array_of(staging.write(dx, Need::aligned, job.x_dtype));
  tensors[JobRole::dscale] = array_of(staging.write(pass.grads[Role::scale], Need::contiguous));
  tensors[JobRole::dshift] = array_of(staging.write(pass.grads[Role::shift], Need::contiguous));
}

/// Points the job to tensors that broadcast to the sum's shape, and joins the axes of rows that all of them walk as
/// one.
void point_to_rows(NormJob& job, RowSteps& steps, const std::array<const Tensor*, JobRole::kWithRows>& tensors) {
  const Shape shape = tensors[JobRole::sum]->shape();
  const int last = shape.rank() - 1;
  std::array<Strides, JobRole::kWithRows> strides = {};
  for (int role = 0; role < JobRole::kWithRows; ++role) {
    if (tensors[role] == nullptr || !tensors[role]->defined()) continue;
    const bool is_half = role == JobRole::cos || role == JobRole::sin;
    strides[role] = broadcast_view("norm", *tensors[role], is_half ? shape.with(-1, shape[-1] / 2) : shape).strides;
    job.tensors[role] = array_of(*tensors[role]), steps.strides[role][0] = strides[role][last];
  }
  int rank = 1;
  auto& sizes = steps.sizes = {shape[last], 1};
  for (int axis = last - 1; axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    bool joins = rank > 1;
    for (int role = 0; role < JobRole::kWithRows; ++role) {
      auto& found = steps.strides[role];
      found[rank] = strides[role][axis];
      joins = joins && found[rank] == found[rank - 1] * sizes[rank - 1];
    }
    joins ? sizes[rank - 1] *= shape[axis] : sizes[rank++] = shape[axis];
  }
  steps.rank = std::max(rank, 2);
}

/// The job sees each tensor with the norm's axis last. The CPU's takes any strides and dtypes.
RowSteps point_to_steps(NormJob& job, const NormCall& call, const NormPass& pass, Staging& staging) {
  const Steps& steps = *call.steps;
  const auto& in = call.in;
  const bool is_backward = pass.dy.defined(), adds = !is_backward && in[Role::residual].defined();
  const Tensor& sum = is_backward ? pass.source : (adds ? pass.sum : in[Role::x]);
  const bool is_gpu = sum.device().is_cuda(), scales = in[Role::branch_scale].defined();
  const Need rows = is_gpu ? Need::rows : Need::nothing, aligned = is_gpu ? Need::aligned : Need::nothing;
  const bool is_last = steps.axis == sum.rank() - 1;
  const auto as_rows = [&](const Tensor& tensor) -> const Tensor& {
    return is_last || !tensor.defined() ? tensor : staging.keep(with_axis_moved(tensor.detach(), steps.axis, -1));
  };
  const auto read = [&](const Tensor& tensor, Need need, std::optional<DType> dtype = {}) -> const Tensor& {
    return staging.read(as_rows(tensor), need, dtype);
  };
  const auto write = [&](const Tensor& tensor, Need need) -> const Tensor& {
    return staging.write(as_rows(tensor), need);
  };
  const auto factor = [&](int role) -> const Tensor& {
    const bool is_narrow = in[role].defined() && in[role].dtype() == sum.dtype();
    return read(in[role], aligned, is_narrow ? sum.dtype() : backend::wide_dtype(sum.dtype()));
  };

  std::array<const Tensor*, JobRole::kWithRows> tensors = {};
  if (adds || scales) tensors[JobRole::x] = &read(in[Role::x], rows);
  if (adds) tensors[JobRole::residual] = &read(in[Role::residual], rows);
  tensors[JobRole::sum] = adds ? &write(sum, aligned) : &read(sum, rows);
  tensors[JobRole::gate] = &read(in[Role::gate], rows);
  tensors[JobRole::branch_scale] = &factor(Role::branch_scale);
  tensors[JobRole::scale] = &factor(Role::scale), tensors[JobRole::shift] = &factor(Role::shift);
  tensors[JobRole::cos] = &staging.read(in[Role::cos], aligned);
  tensors[JobRole::sin] = &staging.read(in[Role::sin], aligned);
  tensors[JobRole::y] = &write(pass.y, aligned);
  tensors[JobRole::dy] = &read(pass.dy, rows, call.out_dtype);
  tensors[JobRole::dsum] = &read(pass.dsum, rows, sum.dtype());
  tensors[JobRole::dx] = &write(pass.grads[Role::x], scales || pass.dsum.defined() ? aligned : rows);
  tensors[JobRole::dresidual] = &write(pass.grads[Role::residual], aligned);
  tensors[JobRole::dgate] = &write(pass.grads[Role::gate], rows);
  job.tensors[JobRole::dscale] = array_of(write(pass.grads[Role::scale], Need::aligned));
  job.tensors[JobRole::dshift] = array_of(write(pass.grads[Role::shift], Need::aligned));
  job.tensors[JobRole::dbranch_scale] = array_of(write(pass.grads[Role::branch_scale], Need::aligned));

  RowSteps result{.scale_offset = steps.scale_offset,
                  .gate_first = steps.gate_first,
                  .activation = steps.activation,
                  .run = steps.run};
  if (steps.round_before_weight && !is_backward) result.rounded = in[Role::x].dtype();
  point_to_rows(job, result, tensors);
  return result;
}

/// With `mixes`, the job has a narrow branch or by-products, and the device may refuse it for those.
bool run_job(const NormCall& call, NormPass& pass, const Tensor& x, bool mixes) {
  Staging staging(call.job_layout);
  const auto parameter = [&](int role) { return array_of(staging.read(call.in[role], Need::contiguous)); };
  NormJob job(call.norm);
  job.weight = parameter(Role::weight), job.bias = parameter(Role::bias);
  job.padding = parameter(Role::padding_mask).as<std::uint8_t>();
  if (!call.steps) job.sample_scale = parameter(Role::scale), job.sample_shift = parameter(Role::shift);
  job.derive();
  backend::Backend& device = backend_of(x);
  backend::CachingAllocator::Handle unread_stats;  // a tensor would cost a small call a tenth of its time
  if (!pass.stats.defined() && !pass.may_have_backward) {
    unread_stats = device.allocator().allocate(job.rows() * job.stat_fields * size_of(wide_dtype(job.x_dtype)));
  } else if (!pass.stats.defined()) {
    pass.stats = empty({job.rows(), job.stat_fields}, {wide_dtype(job.x_dtype), x.device()});
  }
  job.stats = unread_stats ? unread_stats->data : array_of(pass.stats).data;
  job.tensors[JobRole::dweight] = array_of(staging.write(pass.grads[Role::weight], Need::contiguous));
  job.tensors[JobRole::dbias] = array_of(staging.write(pass.grads[Role::bias], Need::contiguous));
  if (mixes) job.tensors[JobRole::rounded] = array_of(pass.rounded);
  if (mixes) job.tensors[JobRole::branch_sums] = array_of(pass.branch_sums);
  if (call.steps) {
    const RowSteps steps = point_to_steps(job, call, pass, staging);
    job.steps = &steps;
    if (pass.workspace) pass.workspace(0);  // this job takes its scratch from the allocator
    if (!device.norm(job, {})) return false;
  } else {
    pass.dy.defined() ? point_backward(job, call, pass, staging) : point_forward(job, call, pass, staging, mixes);
    const auto workspace = pass.workspace ? pass.workspace(device.workspace_bytes(job)) : backend::Workspace();
    if (!device.norm(job, workspace)) return false;
  }
  staging.deliver();
  return true;
}

}  // namespace

bool run_norm(const NormCall& call, NormPass& pass) {
  const auto& in = call.in;
  const bool is_backward = pass.dy.defined();
  const Tensor& x = is_backward ? pass.source : in[Role::x];
  if (!is_backward && !pass.y.defined()) pass.y = empty_in(call.layout, x.shape(), {call.out_dtype, x.device()});
  if (!is_backward && !pass.sum.defined() && in[Role::residual].defined()) {
    pass.sum = empty_in(call.layout, x.shape(), in[Role::residual].options());
  }
  if (x.numel() == 0) {
    for (Tensor& grad : std::span(pass.grads).subspan(Role::weight)) {
      if (grad.defined()) grad.fill(0);
    }
    return true;
  }
  if (pass.rounded.defined() || pass.branch_sums.defined() ||
      (!is_backward && !call.steps && has_narrow_branch(call))) {
    if (run_job(call, pass, x, true)) return true;
    pass.rounded = pass.branch_sums = {};
  }
  return run_job(call, pass, x, false);
}

bool updates_state(const NormCall& call, const Tensor& state) {
  return state.defined() && !call.uses_running_statistics && call.in[Role::x].numel() > 0 &&
         !is_changed_already(state.impl().storage->maker);
}

bool is_aligned(const Tensor& tensor) {
  const View& view = tensor.impl();
  return backend::are_aligned(kNormAlignment, std::intptr_t(view.storage->data) + view.offset * size_of(view.dtype));
}

bool has_rows_of_packs(const Tensor& tensor) {
  constexpr int kMostStridedAxes = 4;
  const int rank = tensor.rank(), in_pack = kNormAlignment / size_of(tensor.dtype());
  const Strides& strides = tensor.impl().strides;
  if (rank < 2 || rank > kMostStridedAxes || strides[rank - 1] != 1 || tensor.size(-1) % in_pack != 0) return false;
  for (int axis = 0; axis < rank - 1; ++axis) {
    if (tensor.size(axis) > 1 && strides[axis] % in_pack != 0) return false;
  }
  return is_aligned(tensor) && tensor.numel() / tensor.size(-1) <= std::numeric_limits<int>::max();
}

}  // namespace norma::detail
