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

using backend::RowSteps;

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

template <class Job>
backend::Workspace workspace_for(const Job& job, const NormPass& pass) {
  return pass.workspace ? backend::Workspace(pass.workspace(backend_of(pass.stats).workspace_bytes(job)))
                        : std::nullopt;
}

void run_forward(const backend::Norm& norm, const NormCall& call, const NormPass& pass, Staging& staging) {
  const Tensor &x = call.in[Role::x], &residual = call.in[Role::residual];
  // The kernels add an x and a residual of their own dtype. Any other sum is made first, and normalised as it is.
  const bool adds_first = residual.defined() && (x.dtype() != norm.x_dtype || residual.dtype() != norm.x_dtype);
  backend::NormForward job{norm};
  if (adds_first) {
    const bool is_exact = norm.x_dtype == DType::f32 && residual.dtype() == DType::f32;  // f32 then rounds only once
    map_into(pass.sum.impl(), MapOp::add, is_exact ? DType::f32 : DType::f64, {x, residual});
  } else {
    job.residual = array_of(staging.read(residual, Need::aligned)).data;
    job.sum = array_of(staging.write(pass.sum, Need::aligned)).data;
  }
  job.x = array_of(staging.read(adds_first ? pass.sum : x, Need::aligned, norm.x_dtype)).data;
  job.y = array_of(staging.write(pass.y, Need::aligned, norm.y_dtype)).data;
  job.stats = array_of(pass.stats).data;
  if (!updates_state(call, call.in[Role::running_mean]))
    return backend_of(x).norm_forward(job, workspace_for(job, pass));

  const auto updated = [&](int role) { return array_of(staging.update(call.in[role], Need::contiguous)); };
  backend_of(x).norm_moments({job,
                              {updated(Role::running_mean), updated(Role::running_var), true, call.momentum,
                               updated(Role::counter).as<int64_t>()}});
  for (const Tensor& state : std::span(call.in).subspan(Role::running_mean)) {
    if (state.defined()) ++state.impl().storage->version;
  }
}

void run_backward(const backend::Norm& norm, const NormCall& call, const NormPass& pass, Staging& staging) {
  const auto parameter_grad = [&](int role) { return array_of(staging.write(pass.grads[role], Need::contiguous)); };
  const Tensor& dx = pass.grads[pass.grads[Role::residual].defined() ? Role::residual : Role::x];
  backend::NormBackward job{norm};
  job.from_output = call.memory_efficient;
  job.x = array_of(staging.read(pass.source, Need::aligned, job.from_output ? norm.y_dtype : norm.x_dtype)).data;
  job.dy = array_of(staging.read(pass.dy, Need::aligned, norm.y_dtype)).data;
  job.dsum = array_of(staging.read(pass.dsum, Need::aligned, norm.x_dtype)).data;
  job.stats = array_of(pass.stats).data;
  job.dx = array_of(staging.write(dx, Need::aligned, norm.x_dtype)).data;
  job.dweight = parameter_grad(Role::weight), job.dbias = parameter_grad(Role::bias);
  job.dsample_scale = parameter_grad(Role::scale), job.dsample_shift = parameter_grad(Role::shift);
  backend_of(pass.source).norm_backward(job, workspace_for(job, pass));
}

/// Points the job to tensors that broadcast to the sum's shape, and joins the axes of rows that all of them walk as
/// one.
void point_to_rows(RowSteps& job, const std::array<const Tensor*, RowSteps::roles>& tensors) {
  const Shape shape = tensors[RowSteps::sum]->shape();
  const int last = shape.rank() - 1;
  std::array<Strides, RowSteps::roles> strides = {};
  for (int role = 0; role < RowSteps::roles; ++role) {
    if (tensors[role] == nullptr || !tensors[role]->defined()) continue;
    const bool is_half = role == RowSteps::cos || role == RowSteps::sin;
    strides[role] = broadcast_view("norm", *tensors[role], is_half ? shape.with(-1, shape[-1] / 2) : shape).strides;
    job.tensors[role] = {array_of(*tensors[role]), {strides[role][last]}};
  }
  job.sizes = {shape[last], 1};
  job.rank = 1;
  for (int axis = last - 1; axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    bool joins = job.rank > 1;
    for (int role = 0; role < RowSteps::roles; ++role) {
      auto& found = job.tensors[role].strides;
      found[job.rank] = strides[role][axis];
      joins = joins && found[job.rank] == found[job.rank - 1] * job.sizes[job.rank - 1];
    }
    joins ? job.sizes[job.rank - 1] *= shape[axis] : job.sizes[job.rank++] = shape[axis];
  }
  job.rank = std::max(job.rank, 2);
}

/// The job sees each tensor with the norm's axis last. The CPU's takes any strides and dtypes.
bool run_steps(const backend::Norm& norm, const NormCall& call, const NormPass& pass, Staging& staging) {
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

  std::array<const Tensor*, RowSteps::roles> tensors = {};
  if (adds || scales) tensors[RowSteps::x] = &read(in[Role::x], rows);
  if (adds) tensors[RowSteps::residual] = &read(in[Role::residual], rows);
  tensors[RowSteps::sum] = adds ? &write(sum, aligned) : &read(sum, rows);
  tensors[RowSteps::gate] = &read(in[Role::gate], rows);
  tensors[RowSteps::branch_scale] = &factor(Role::branch_scale);
  tensors[RowSteps::scale] = &factor(Role::scale), tensors[RowSteps::shift] = &factor(Role::shift);
  tensors[RowSteps::cos] = &staging.read(in[Role::cos], aligned);
  tensors[RowSteps::sin] = &staging.read(in[Role::sin], aligned);
  tensors[RowSteps::y] = &write(pass.y, aligned);
  tensors[RowSteps::dy] = &read(pass.dy, rows, call.out_dtype);
  tensors[RowSteps::dsum] = &read(pass.dsum, rows, sum.dtype());
  tensors[RowSteps::dx] = &write(pass.grads[Role::x], scales || pass.dsum.defined() ? aligned : rows);
  tensors[RowSteps::dresidual] = &write(pass.grads[Role::residual], aligned);
  tensors[RowSteps::dgate] = &write(pass.grads[Role::gate], rows);

  RowSteps job{norm};
  point_to_rows(job, tensors);
  job.stats = array_of(pass.stats).data;
  job.scale_offset = steps.scale_offset;
  job.gate_first = steps.gate_first;
  job.activation = steps.activation;
  job.run = steps.run;
  job.dweight = array_of(staging.write(pass.grads[Role::weight], Need::contiguous));
  job.dbias = array_of(staging.write(pass.grads[Role::bias], Need::contiguous));
  job.dscale = array_of(write(pass.grads[Role::scale], Need::aligned));
  job.dshift = array_of(write(pass.grads[Role::shift], Need::aligned));
  job.dbranch_scale = array_of(write(pass.grads[Role::branch_scale], Need::aligned));
  if (pass.workspace) pass.workspace(0);  // this job takes its scratch from the allocator
  return backend_of(sum).row_steps(job);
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

  Staging staging(call.job_layout);
  const auto parameter = [&](int role) { return array_of(staging.read(in[role], Need::contiguous)); };
  backend::Norm norm = call.norm;
  norm.weight = parameter(Role::weight), norm.bias = parameter(Role::bias);
  norm.padding = parameter(Role::padding_mask).as<std::uint8_t>();
  if (!call.steps) norm.sample_scale = parameter(Role::scale), norm.sample_shift = parameter(Role::shift);
  norm.derive();
  if (!pass.stats.defined()) {
    pass.stats = empty({norm.rows(), norm.stat_fields}, {backend::wide_dtype(norm.x_dtype), x.device()});
  }
  if (!call.steps) {
    (is_backward ? run_backward : run_forward)(norm, call, pass, staging);
  } else if (!run_steps(norm, call, pass, staging)) {
    return false;
  }
  staging.deliver();
  return true;
}

bool updates_state(const NormCall& call, const Tensor& state) {
  return state.defined() && !call.uses_running_statistics && call.in[Role::x].numel() > 0 &&
         !is_changed_already(state.impl().storage->maker);
}

bool is_aligned(const Tensor& tensor) {
  const View& view = tensor.impl();
  return (reinterpret_cast<std::intptr_t>(view.storage->data) + view.offset * size_of(view.dtype)) % kNormAlignment ==
         0;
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
