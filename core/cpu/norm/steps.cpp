// A norm with its steps. A few rows at a time go through the element-wise kernels and the norm's own, in buffers that
// stay in the L2 cache, so memory sees each tensor once.
#include <variant>

#include "core/cpu/kernels.hpp"
#include "core/cpu/norm/support.hpp"

namespace norma::cpu {
namespace {

using Role = RowSteps::Role;

/// How the rows are cut, which depends on the shape alone. A chunk of rows adds to the same partial gradients, and
/// holds whole runs or a piece of one. A batch of them is in the buffers at a time.
struct StepCuts {
  static constexpr int64_t kBatchElements = 16384, kFewestRows = 4, kLongestChain = 256, kFewestChunks = 32;

  explicit StepCuts(const RowSteps& job)
      : batch(std::min(std::clamp(kBatchElements / job.width(), kFewestRows, kLongestChain), job.rows())),
        chunk(std::max<int64_t>(std::min(job.rows() / kFewestChunks, kLongestChain) / batch, 1) * batch),
        span(std::max(job.run, chunk / job.run * job.run)),
        pieces(ceil_div(span, chunk)),
        chunks(ceil_div(job.rows(), span) * pieces) {}

  int64_t batch, chunk;
  int64_t span, pieces;  // whole runs, and the chunks that they are cut into
  int64_t chunks;
};

/// What the threads share.
template <class A>
struct StepSums {
  StepSums(const RowSteps& job, const StepCuts& cuts)
      : dweight(job.dweight, cuts.chunks, job.width(), 1),
        dbias(job.dbias, cuts.chunks, job.width(), 1),
        dscale(job.dscale, cuts.pieces, job.rows() / job.run * job.width(), 1),
        dshift(job.dshift, cuts.pieces, job.rows() / job.run * job.width(), 1),
        dbranch_scale(job.dbranch_scale, cuts.pieces, job.rows() / job.run * job.width(), 1) {}

  PartialGradient<A> dweight, dbias, dscale, dshift, dbranch_scale;
};

/// One thread's buffers, and the batch of rows that is in them.
template <class A>
class StepBatch {
 public:
  StepBatch(const RowSteps& job, const StepCuts& cuts, const WideParameters<A>& parameters, const StepSums<A>& sums)
      : job_(job), cuts_(cuts), sums_(sums), norm_(job), width_(job.width()) {
    norm_.weight = {const_cast<A*>(parameters.weight()), dtype_of<A>()};
    norm_.bias = {const_cast<A*>(parameters.bias()), dtype_of<A>()};
    norm_.weight_offset = 0;
    const auto buffers = {&sum_, &gate_, &gated_, &z_, &u_, &grad_, &term_};
    const int64_t pitch = round_up(cuts.batch * width_, kCacheLine) + kCacheLine;
    memory_ = Scratch<A>(std::ssize(buffers) * pitch + cuts.batch * kMaxStatFields);
    unused_stats_ = memory_.data();
    for (A** buffer : buffers) *buffer = std::exchange(unused_stats_, unused_stats_ + pitch);
  }

  void run(int64_t chunk) {
    const int64_t span_start = chunk / cuts_.pieces * cuts_.span;
    chunk_ = chunk;
    chunk_start_ = span_start + chunk % cuts_.pieces * cuts_.chunk;
    const int64_t end = std::min({chunk_start_ + cuts_.chunk, span_start + cuts_.span, job_.rows()});
    for (first_ = chunk_start_; first_ < end; first_ += cuts_.batch) {
      norm_.samples = std::min(cuts_.batch, end - first_);
      job_.has(Role::dy) ? backward() : forward();
    }
  }

 private:
  /// A buffer, or the batch's rows of a tensor.
  using Place = std::variant<A*, Role>;

  void forward() {
    if (job_.has(Role::branch_scale)) {
      apply(MapOp::multiply_add, Role::sum, {Role::x, Role::branch_scale, Role::residual});
    } else if (job_.has(Role::residual)) {
      apply(MapOp::add, Role::sum, {Role::x, Role::residual});
    }
    if (needs_no_buffer()) return forward_without_buffer();
    kernels().forward_rows({norm_, load_input(), z_, stats()});
    // The last step writes y, unless that takes a transposing copy.
    const bool ends_in_copy = job_.has(Role::cos) || job_.tensors[Role::y].strides[0] != 1;
    const Place last = ends_in_copy ? Place(z_) : Role::y;
    if (is_modulated()) modulate(activates() || gates_result() ? z_ : last);
    if (activates()) apply(activation(), gates_result() ? z_ : last, {z_});
    if (gates_result()) apply(MapOp::multiply, last, {z_, gate_});
    if (job_.has(Role::cos)) rotate(z_, 1);
    if (ends_in_copy || !(is_modulated() || activates() || gates_result())) apply(MapOp::copy, Role::y, {z_});
  }

  /// Whether the batch is contiguous rows under one scale and shift, and those are all that follows the sum.
  bool needs_no_buffer() const {
    const auto has_row_stride = [&](Role role, int64_t stride) {
      return job_.has(role) && job_.tensors[role].strides[0] == 1 && job_.tensors[role].strides[1] == stride;
    };
    if (job_.weight || job_.bias || activates() || job_.has(Role::gate) || job_.has(Role::cos)) return false;
    return has_row_stride(Role::scale, 0) && (job_.centred ? has_row_stride(Role::shift, 0) : !job_.has(Role::shift)) &&
           has_row_stride(Role::sum, width_) && has_row_stride(Role::y, width_) &&
           job_.tensors[Role::sum].array.dtype == job_.tensors[Role::y].array.dtype &&
           first_ % job_.sizes[1] + norm_.samples <= job_.sizes[1];
  }

  /// The row kernel takes the scale and the shift as its parameters, which gives the same bits.
  void forward_without_buffer() const {
    const auto rows = [&](Role role) { return operand(role, first_).array; };
    NormForward pass{norm_, rows(Role::sum).data, rows(Role::y).data, stats()};
    pass.x_dtype = pass.y_dtype = rows(Role::y).dtype;
    pass.weight = rows(Role::scale);
    if (job_.centred) pass.bias = rows(Role::shift);
    kernels().forward_rows(pass);
  }

  void backward() {
    const A* input = load_input();
    const bool needs_u = activates() || gates_result();
    if (needs_u || job_.dscale) kernels().forward_rows({norm_, input, z_, unused_stats_});
    if (needs_u && is_modulated()) modulate(u_);
    A* const u = is_modulated() ? u_ : z_;
    apply(MapOp::copy, grad_, {Role::dy});
    if (job_.has(Role::cos)) rotate(grad_, -1);
    if (gates_result()) {
      if (activates()) apply(activation(), term_, {u});
      through_gate(activates() ? term_ : u);
    }
    if (activates())
      apply(job_.activation == Activation::silu ? MapOp::silu_grad : MapOp::relu_grad, grad_, {grad_, u});
    add_to_run(sums_.dshift, nullptr);
    add_to_run(sums_.dscale, z_);
    if (job_.has(Role::scale)) apply(MapOp::multiply, grad_, {grad_, Role::scale});

    NormBackward pass{norm_, input, false, grad_, stats(), nullptr, term_};
    if (job_.dweight) pass.dweight = {z_, dtype_of<A>()};
    if (job_.dbias) pass.dbias = {u_, dtype_of<A>()};
    kernels().backward_rows(pass);
    add_to_chunk(sums_.dweight, z_);
    add_to_chunk(sums_.dbias, u_);
    std::swap(grad_, term_);

    if (job_.gate_first) through_gate(sum_);
    if (job_.has(Role::dsum)) apply(MapOp::add, grad_, {grad_, Role::dsum});
    if (job_.has(Role::dresidual)) apply(MapOp::copy, Role::dresidual, {grad_});
    if (job_.dbranch_scale) apply(MapOp::copy, term_, {Role::x});
    add_to_run(sums_.dbranch_scale, term_);
    if (job_.has(Role::branch_scale)) apply(MapOp::multiply, grad_, {grad_, Role::branch_scale});
    if (job_.has(Role::dx)) apply(MapOp::copy, Role::dx, {grad_});
  }

  bool is_modulated() const { return job_.has(Role::scale) || job_.has(Role::shift); }
  bool activates() const { return job_.activation != Activation::none; }
  A* stats() const { return static_cast<A*>(job_.stats) + first_ * job_.stat_fields; }
  bool gates_result() const { return job_.has(Role::gate) && !job_.gate_first; }
  MapOp activation() const { return job_.activation == Activation::silu ? MapOp::silu : MapOp::relu; }

  /// Fills sum_ and gate_, and returns what is normalised.
  const A* load_input() {
    apply(MapOp::copy, sum_, {Role::sum});
    if (job_.has(Role::gate)) apply(MapOp::silu, gate_, {Role::gate});
    if (job_.gate_first) apply(MapOp::multiply, gated_, {sum_, gate_});
    return job_.gate_first ? gated_ : sum_;
  }

  /// out = z·scale + shift
  void modulate(Place out) {
    if (!job_.has(Role::scale)) return apply(MapOp::add, out, {z_, Role::shift});
    apply(job_.has(Role::shift) ? MapOp::multiply_add : MapOp::multiply, out, {z_, Role::scale, Role::shift});
  }

  /// Takes grad_ from the product of `factor` and silu(gate) to `factor`, and writes the gate's gradient.
  void through_gate(A* factor) {
    if (job_.has(Role::dgate)) {
      apply(MapOp::multiply, term_, {grad_, factor});
      apply(MapOp::silu_grad, Role::dgate, {term_, Role::gate});
    }
    apply(MapOp::multiply, grad_, {grad_, gate_});
  }

  /// The gradient of a rotation is the rotation in the other `direction`.
  void rotate(A* values, A direction) {
    const int64_t half = width_ / 2;
    apply(MapOp::copy, term_, {Role::cos}, half);
    apply(MapOp::copy, term_ + half, {Role::sin}, half);
    for (int64_t start = 0; start < norm_.samples * width_; start += width_) {
#pragma omp simd
      for (int64_t i = start; i < start + half; ++i) {
        const A a = values[i], b = values[i + half], cos = term_[i], sin = direction * term_[i + half];
        values[i] = a * cos - b * sin;
        values[i + half] = b * cos + a * sin;
      }
    }
  }

  /// Adds each row of grad_, times that of `factor` if there is one, to its run's partial gradient.
  void add_to_run(const PartialGradient<A>& partials, const A* factor) const {
    if (partials.at(0) == nullptr) return;
    for (int64_t row = first_; row < first_ + norm_.samples; ++row) {
      const int64_t place = chunk_ % cuts_.pieces * (job_.rows() / job_.run) + row / job_.run;
      const int64_t start = (row - first_) * width_;
      add(partials.cleared(place * width_, row == chunk_start_ || row % job_.run == 0 ? width_ : 0), grad_ + start,
          factor == nullptr ? nullptr : factor + start);
    }
  }
  void add_to_chunk(const PartialGradient<A>& partials, const A* row) const {
    if (A* total = partials.cleared(chunk_ * width_, first_ == chunk_start_ ? width_ : 0)) add(total, row, nullptr);
  }
  void add(A* __restrict total, const A* row, const A* factor) const {
    for (int64_t i = 0; i < width_; ++i) total[i] += factor == nullptr ? row[i] : row[i] * factor[i];
  }

  /// out = op(inputs), on the first `columns` of each row. A tensor's rows are evenly spaced only along its axis 1, so
  /// the batch is cut where that axis ends.
  void apply(MapOp op, Place out, std::array<Place, 3> inputs, int64_t columns = 0) const {
    for (int64_t row = first_, count = 0; row < first_ + norm_.samples; row += count) {
      count = std::min(first_ + norm_.samples - row, job_.sizes[1] - row % job_.sizes[1]);
      Map map{op, dtype_of<A>(), 2, {columns > 0 ? columns : width_, count}};
      map.count = map.sizes[0] * count;
      map.out = operand(out, row);
      map.in = {operand(inputs[0], row), operand(inputs[1], row), operand(inputs[2], row)};
      const auto is_one_run = [&](const Operand& o) { return !o.array || o.strides[1] == o.strides[0] * map.sizes[0]; };
      if (is_one_run(map.out) && std::ranges::all_of(map.in, is_one_run)) map.rank = 1, map.sizes = {map.count};
      kernels().map(map);
    }
  }

  Operand operand(Place place, int64_t row) const {
    if (A* const* buffer = std::get_if<A*>(&place)) {
      return *buffer == nullptr ? Operand{} : Operand{{*buffer + (row - first_) * width_, dtype_of<A>()}, {1, width_}};
    }
    Operand rows = job_.tensors[std::get<Role>(place)];
    for (int axis = 1; axis < job_.rank; row /= job_.sizes[axis++]) {
      rows.array = rows.array + row % job_.sizes[axis] * rows.strides[axis];
    }
    return rows;
  }

  const RowSteps& job_;
  const StepCuts& cuts_;
  const StepSums<A>& sums_;
  Norm norm_;  // of the batch
  int64_t width_;
  int64_t chunk_ = 0, chunk_start_ = 0, first_ = 0;
  Scratch<A> memory_;
  A *sum_ = nullptr, *gate_ = nullptr, *gated_ = nullptr;  // the rounded sum, silu(gate), and their product
  A *z_ = nullptr, *u_ = nullptr;  // the norm's result, before and after the scale and the shift
  A *grad_ = nullptr, *term_ = nullptr, *unused_stats_ = nullptr;
};

}  // namespace

void row_steps(const RowSteps& job) {
  with_wide_float_type(job.x_dtype, [&]<class A>(A /*type*/) {
    const StepCuts cuts(job);
    const WideParameters<A> parameters(job, job.width(), 1);
    const StepSums<A> sums(job, cuts);
    parallel_for(cuts.chunks, job.rows() * job.width() * 32, [&](int64_t first, int64_t last) {
      StepBatch<A> batch(job, cuts, parameters, sums);
      for (int64_t chunk = first; chunk < last; ++chunk) batch.run(chunk);
    });
    for (const auto* sum : {&sums.dweight, &sums.dbias, &sums.dscale, &sums.dshift, &sums.dbranch_scale}) sum->finish();
  });
}

}  // namespace norma::cpu
