// A norm with its steps. Each pass is two loops over a batch of rows that stays in the cache: one reduces and one
// applies, and both take the steps on their way.
#include "core/cpu/kernels.hpp"
#include "core/cpu/norm/batch.hpp"
#include "core/cpu/norm/strip.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {
namespace {

using Role = JobRole;
enum Summed { dweight, dbias, dscale, dshift, dbranch_scale, summed };
constexpr int64_t kLongestChain = 256, kBatchElements = 4096;

/// How the rows are cut, which depends on the shape alone. A chunk of rows adds to the same partial gradients, and
/// holds whole runs or a piece of one.
template <class A>
struct StepCuts {
  const NormJob& job;
  int64_t width = job.width(), run = job.steps->run, runs = job.rows() / run, factors = runs * width;
  int64_t chunk =
      std::clamp<int64_t>(std::bit_ceil<std::uint64_t>(std::max(job.rows() / 32, 32768 / width)), 4, kLongestChain);
  int64_t span = std::max(run, chunk / run * run);  // whole runs
  int64_t pieces = ceil_div(span, chunk), chunks = ceil_div(job.rows(), span) * pieces;
  std::array<PartialGradient<A>, summed> partials = {{{job.tensors[Role::dweight], chunks, width, 1},
                                                      {job.tensors[Role::dbias], chunks, width, 1},
                                                      {job.tensors[Role::dscale], pieces, factors, 1},
                                                      {job.tensors[Role::dshift], pieces, factors, 1},
                                                      {job.tensors[Role::dbranch_scale], pieces, factors, 1}}};
};

/// One thread's buffers, and the batch of rows that it works on. Where a batch ends changes no bit.
template <class A>
class StepBatch {
 public:
  StepBatch(const NormJob& job, const StepCuts<A>& cuts, const WideParameters<A>& parameters)
      : job_(job), steps_(*job.steps), cuts_(cuts), width_(job.width()), pitch_(round_up(width_, kLanes)) {
    // A transposed tensor is copied in whole cache lines.
    const int64_t least = steps_.strides[Role::sum][0] == 1 ? 1 : kCacheLine / 2;
    most_rows_ = std::min({round_up(ceil_div(kBatchElements, pitch_), least), cuts.chunk, steps_.sizes[1]});
    const auto buffer = [&](bool is_needed, int64_t rows) {
      A* values = is_needed ? memory_.emplace_back(rows * pitch_ + kLanes).data() : nullptr;
      if (is_needed) std::fill_n(values, rows * pitch_ + kLanes, 0);
      return values;
    };
    for (int role = 0; role < Role::kWithRows; ++role) {
      const Array& array = job.tensors[role];
      const bool has_vectors = (job.has(Role::cos) ? width_ / 2 : width_) % kLanes == 0 && steps_.strides[role][0] == 1;
      copies_[role] = buffer(array && !(has_vectors && Rows<A>::takes(array.dtype)), most_rows_);
    }
    for (int k = 0; k < summed; ++k) totals_[k] = buffer(cuts.partials[k].at(0) != nullptr, 1);
    x_ = buffer(true, most_rows_), grad_ = buffer(job.is_backward() || steps_.rounded, most_rows_);
    if (job.weight) std::copy_n(parameters.weight(), width_, weight_ = buffer(true, 1));
    if (job.bias) std::copy_n(parameters.bias(), width_, bias_ = buffer(true, 1));
  }

  void run(int64_t chunk) {
    const int64_t span_start = chunk / cuts_.pieces * cuts_.span;
    piece_ = chunk % cuts_.pieces;
    first_ = span_start + piece_ * cuts_.chunk;
    end_ = std::min({first_ + cuts_.chunk, span_start + cuts_.span, job_.rows()});
    for (; first_ < end_; first_ += rows_) {
      // A tensor's rows are evenly spaced only along its axis 1.
      rows_ = std::min({most_rows_, end_ - first_, steps_.sizes[1] - first_ % steps_.sizes[1]});
      for (int role = 0; role < Role::kWithRows; ++role) {
        if (job_.has(role)) locate(role);
      }
      has(Role::dy) ? backward() : forward();
      for (const int role : {Role::y, Role::dx, Role::dresidual, Role::dgate}) copy(role, false);
    }
    hand_over(dweight, chunk), hand_over(dbias, chunk);
  }

 private:
  static constexpr int64_t kLanes = Vectors<A, 1>::kLanes;

  HWY_NOINLINE HWY_FLATTEN void forward() {
    if (has(Role::residual)) add_residual();
    for (int64_t row = 0; row < rows_; ++row) {
      sums_[row] = sum_along<A>(width_, [&](auto p, int64_t i) NORMA_IN_LOOP {
        const auto x = input(p, row, i);
        x.store(x_ + row * pitch_ + i);
        return std::array{x, x};
      });
    }
    for (int64_t row = 0; row < rows_; ++row) job_.centred ? save_stats<true>(row) : save_stats<false>(row);
    const Rows<A> result = has(Role::cos) ? as_rows(x_) : at_[Role::y];
    for (int64_t row = 0; row < rows_; ++row) {
      along<A>(0, width_, [&, n = steps_.rounded ? round(row) : normaliser(row)](auto p, int64_t i) NORMA_IN_LOOP {
        auto y = activated(affine(normalised(p.load(x_ + row * pitch_ + i), n), i), row, i).value;
        if (has(Role::gate) && !steps_.gate_first) y = y * silu(at_[Role::gate].load(p, row, i)).value;
        result.store(y, row, i);
      });
    }
    if (has(Role::cos)) rotate(result, at_[Role::y], 1);
  }

  HWY_NOINLINE HWY_FLATTEN void backward() {
    const Rows<A> dy = has(Role::cos) ? as_rows(grad_) : at_[Role::dy];
    if (has(Role::cos)) rotate(at_[Role::dy], dy, -1);
    const bool gates_result = has(Role::gate) && !steps_.gate_first;
    for (int64_t row = 0; row < rows_; ++row) {
      sums_[row] = sum_along<A>(width_, [&, n = normaliser(row)](auto p, int64_t i) NORMA_IN_LOOP {
        const auto x_hat = normalised(input(p, row, i), n);
        x_hat.store(x_ + row * pitch_ + i);
        auto g = dy.load(p, row, i);
        const auto z = affine(x_hat, i);
        if (gates_result || steps_.activation != Activation::none) {
          const auto [u, slope] = activated(z, row, i);
          if (gates_result) g = through_gate(g, u, row, i);
          g = steps_.activation == Activation::relu ? zero_unless_positive(u, g) : g * slope;
        }
        add(dshift, g, p.all(1), i), add(dscale, g, z, i);
        if (has(Role::scale)) g = g * at_[Role::scale].load(p, row, i);
        add(dbias, g, p.all(1), i), add(dweight, g, x_hat, i);
        if (weight_ != nullptr) g = g * p.load(weight_ + i);
        g.store(grad_ + row * pitch_ + i);
        return std::array{g, x_hat};
      });
      end_row(dscale, row), end_row(dshift, row);
    }
    for (int64_t row = 0; row < rows_; ++row) {
      const GradSums<A> sums{sums_[row][0], sums_[row][1]};
      const DxTerms<A> terms =
          job_.centred ? stats<true>(row).dx_terms(sums, job_) : stats<false>(row).dx_terms(sums, job_);
      along<A>(0, width_, [&, n = normaliser(row), terms](auto p, int64_t i) NORMA_IN_LOOP {
        auto g = p.load(grad_ + row * pitch_ + i) - p.all(terms.offset);
        g = mul_add(p.load(x_ + row * pitch_ + i), p.all(-terms.slope), g) * p.all(n.r) * p.all(n.scale);
        if (steps_.gate_first) g = through_gate(g, at_[Role::sum].load(p, row, i), row, i);
        if (has(Role::dsum)) g = g + at_[Role::dsum].load(p, row, i);
        if (has(Role::dresidual)) at_[Role::dresidual].store(g, row, i);
        if (has(Role::branch_scale)) {
          add(dbranch_scale, g, at_[Role::x].load(p, row, i), i);
          g = g * at_[Role::branch_scale].load(p, row, i);
        }
        if (has(Role::dx)) at_[Role::dx].store(g, row, i);
      });
      end_row(dbranch_scale, row);
    }
  }

  /// Puts the rounded x̂ in the row's place, and returns a normaliser that leaves it alone.
  HWY_NOINLINE HWY_FLATTEN Normaliser<A> round(int64_t row) const {
    A* const x = x_ + row * pitch_;
    along<A>(0, width_,
             [&, n = normaliser(row)](auto p, int64_t i) NORMA_IN_LOOP { normalised(p.load(x + i), n).store(x + i); });
    narrow(x, width_, {grad_, *steps_.rounded});
    widen({grad_, *steps_.rounded}, width_, x);
    return {1, -A{0}, 1, -A{0}};
  }

  /// The norm reads the sum back, so that it sees it rounded.
  HWY_NOINLINE HWY_FLATTEN void add_residual() {
    for (int64_t row = 0; row < rows_; ++row) {
      along<A>(0, width_, [&](auto p, int64_t i) NORMA_IN_LOOP {
        const auto factor = has(Role::branch_scale) ? at_[Role::branch_scale].load(p, row, i) : p.all(1);
        at_[Role::sum].store(mul_add(at_[Role::x].load(p, row, i), factor, at_[Role::residual].load(p, row, i)), row,
                             i);
      });
    }
    copy(Role::sum, false), copy(Role::sum, true);
  }

  /// The gradient of a rotation is the rotation in the other `direction`.
  HWY_NOINLINE HWY_FLATTEN void rotate(Rows<A> from, Rows<A> to, A direction) const {
    for (int64_t k = 0, half = width_ / 2; k < 2 * rows_; ++k) {
      const int64_t row = k / 2, own = k % 2 * half;
      along<A>(0, half, [&, sign = own == 0 ? -direction : direction](auto p, int64_t i) NORMA_IN_LOOP {
        const auto other = from.load(p, row, half - own + i) * at_[Role::sin].load(p, row, i) * p.all(sign);
        to.store(mul_add(from.load(p, row, own + i), at_[Role::cos].load(p, row, i), other), row, own + i);
      });
    }
  }

  /// A row as a source for compute_moments(). The first guess of the mean is zero, and its sums are known.
  struct Source {
    const A* x;
    int64_t width;
    std::array<A, 2> known;

    SumAndCount<A> total(A /*scale*/) const { return {0, A(width)}; }
    DeviationSums<A> deviations(A scale, A centre) const {
      if (scale == 1 && centre == 0) return {known[0], known[1]};
      return std::bit_cast<DeviationSums<A>>(sum_along<A>(width, [&](auto p, int64_t i) NORMA_IN_LOOP {
        const auto deviation = mul_add(p.load(x + i), p.all(scale), p.all(-centre));
        return std::array{deviation, deviation};
      }));
    }
    static bool any(bool flag) { return flag; }
  };
  template <bool Centred>
  void save_stats(int64_t row) const {
    const Moments<A> moments = compute_moments<A, Centred>(Source{x_ + row * pitch_, width_, sums_[row]}, job_);
    Stats<A, Centred>::of(moments, job_).save(job_.stats, first_ + row, job_);
  }
  template <bool Centred>
  Stats<A, Centred> stats(int64_t row) const {
    return Stats<A, Centred>::load(job_.stats, first_ + row, job_);
  }
  Normaliser<A> normaliser(int64_t row) const {
    return job_.centred ? normaliser_of(stats<true>(row)) : normaliser_of(stats<false>(row));
  }

  HWY_INLINE auto input(auto p, int64_t row, int64_t i) const {
    const auto sum = at_[Role::sum].load(p, row, i);
    return steps_.gate_first ? sum * silu(at_[Role::gate].load(p, row, i)).value : sum;
  }
  HWY_INLINE static auto normalised(auto x, const Normaliser<A>& n) {
    return mul_add(mul_add(x, x.all(n.scale), x.all(n.minus_centre)), x.all(n.r), x.all(n.shift));
  }
  HWY_INLINE auto affine(auto x_hat, int64_t i) const {
    if (weight_ != nullptr) x_hat = x_hat * x_hat.load(weight_ + i);
    return bias_ != nullptr ? x_hat + x_hat.load(bias_ + i) : x_hat;
  }
  template <class P>
  HWY_INLINE Activated<P> activated(P u, int64_t row, int64_t i) const {
    if (has(Role::scale)) u = u * at_[Role::scale].load(u, row, i);
    if (has(Role::shift)) u = u + at_[Role::shift].load(u, row, i);
    if (steps_.activation == Activation::silu) return silu(u);
    return {steps_.activation == Activation::relu ? zero_unless_positive(u, u) : u, P::all(1)};
  }
  /// Takes `g` from factor·silu(gate) to the factor, and writes the gate's gradient.
  HWY_INLINE auto through_gate(auto g, auto factor, int64_t row, int64_t i) const {
    const auto [value, slope] = silu(at_[Role::gate].load(g, row, i));
    if (has(Role::dgate)) at_[Role::dgate].store(g * factor * slope, row, i);
    return g * value;
  }

  HWY_INLINE void add(Summed which, auto g, auto factor, int64_t i) const {
    if (A* total = totals_[which]) mul_add(g, factor, g.load(total + i)).store(total + i);
  }
  HWY_INLINE void end_row(Summed which, int64_t row) const {
    if (totals_[which] == nullptr || ((first_ + row + 1) % steps_.run != 0 && first_ + row + 1 != end_)) return;
    hand_over(which, piece_ * cuts_.runs + (first_ + row) / steps_.run);
  }
  HWY_NOINLINE void hand_over(Summed which, int64_t place) const {
    if (totals_[which] == nullptr) return;
    std::copy_n(totals_[which], width_, cuts_.partials[which].at(place * width_));
    std::fill_n(totals_[which], pitch_, 0);
  }

  bool has(int role) const { return static_cast<bool>(at_[role].array); }
  Rows<A> as_rows(A* buffer) const { return {{buffer, dtype_of<A>()}, pitch_}; }

  /// The batch's rows in a tensor.
  Rows<A> in_tensor(int role) const {
    const Array& array = job_.tensors[role];
    const auto& strides = steps_.strides[role];
    int64_t at = 0, next = 0;
    for (int64_t axis = 1, inner = 1; axis < steps_.rank; inner *= steps_.sizes[axis++]) {
      at += first_ / inner % steps_.sizes[axis] * strides[axis];
      next += (first_ + rows_) / inner % steps_.sizes[axis] * strides[axis];
    }
    return {array + at, strides[1], (next - at) * size_of(array.dtype)};
  }
  /// Points the loops to the batch, or to a copy if they cannot take the tensor in whole vectors.
  void locate(int role) {
    at_[role] = in_tensor(role);
    if (copies_[role] == nullptr) return;
    at_[role] = {{copies_[role], dtype_of<A>()}, at_[role].step == 0 ? 0 : columns(role)};
    if (role == Role::sum ? !job_.has(Role::residual) : role < Role::dx && role != Role::y) copy(role, true);
  }
  int64_t columns(int role) const { return role == Role::cos || role == Role::sin ? width_ / 2 : width_; }
  HWY_NOINLINE void copy(int role, bool inwards) const {
    if (copies_[role] == nullptr) return;
    const Rows<A> tensor = in_tensor(role), buffer = at_[role];
    const int64_t stride = steps_.strides[role][0], width = columns(role), rows = tensor.step == 0 ? 1 : rows_;
    if (tensor.step == 1 && Rows<A>::takes(tensor.array.dtype) && std::min(width, rows) >= kLanes) {
      const Rows<A> across{tensor.array, stride, tensor.ahead};
      return inwards ? transpose(across, buffer, width, rows) : transpose(buffer, across, rows, width);
    }
    Map map{MapOp::copy, dtype_of<A>(), 2, {width, rows}, width * rows};
    if (tensor.step == stride * width) map.rank = 1, map.sizes = {map.count};
    map.in[0] = {tensor.array, {stride, tensor.step}}, map.out = {buffer.array, {1, width}};
    if (!inwards) std::swap(map.in[0], map.out);
    cpu_backend().map(map);
  }

  const NormJob job_;
  const RowSteps steps_;
  const StepCuts<A>& cuts_;
  int64_t width_, pitch_, most_rows_;
  int64_t piece_ = 0, end_ = 0, first_ = 0, rows_ = 0;  // of the chunk, and of the batch
  std::array<Rows<A>, Role::kWithRows> at_ = {};
  std::array<std::array<A, 2>, kLongestChain> sums_;  // of each row
  std::vector<Scratch<A>> memory_;
  std::array<A*, Role::kWithRows> copies_;
  std::array<A*, summed> totals_;
  A *x_, *grad_, *weight_ = nullptr, *bias_ = nullptr;  // x_ has the norm's input, or x̂ in the backward pass
};

}  // namespace

void row_steps(const NormJob& job) {
  with_wide_float_type(job.x_dtype, [&]<class A>(A /*type*/) {
    const StepCuts<A> cuts{job};
    const WideParameters<A> parameters(job, job.width(), 1);
    parallel_for(cuts.chunks, job.rows() * job.width() * 16, [&](int64_t first, int64_t last) {
      StepBatch<A> batch(job, cuts, parameters);
      for (int64_t chunk = first; chunk < last; ++chunk) batch.run(chunk);
    });
    for (const PartialGradient<A>& partial : cuts.partials) partial.finish();
  });
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
