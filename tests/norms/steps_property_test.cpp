// Seeded draws of the steps before and after a row norm, against their formula in f64.
#include "tests/norms/draw.hpp"
#include "tests/support/guards.hpp"

namespace {

/// A row norm with a random choice of steps. The tensors are x, the residual, the weight, the bias, the scale, the
/// shift, the branch's scale and the gate.
class RowForm {
 public:
  /// A `usual` form is one that a GPU fuses: it has at most one step beside the scale and shift, and rows of whole
  /// packs.
  RowForm(Draw& draw, DType dtype, bool usual) : centred_(draw.one_in(2)), gate_first_(draw.one_in(2)) {
    Shape shape;
    const int rank = 2 + draw.below(3), long_axis = draw.below(rank);
    for (int axis = 0; axis < rank; ++axis) shape.push_back(3 + draw.below(axis == long_axis ? 4 << draw.below(9) : 3));
    if (usual) shape = shape.with(-1, 16 * (1 + shape[-1] / 2));
    axis_ = !usual && draw.one_in(4) ? draw.below(rank) : rank - 1;
    rotates_ = shape[-1] % 2 == 0 && draw.one_in(2);
    activation_ = draw.one_in(3) ? Activation::silu : Activation::none;
    const auto shared = [&] {
      Shape sizes;
      for (const int64_t size : shape) sizes.push_back(draw.one_in(2) ? 1 : size);
      return sizes;
    };
    Shape common = shared().with(axis_, shape[axis_]);
    if (usual) {
      const int own_axes = draw.below(rank);
      for (int axis = 0; axis < axis_; ++axis) common = common.with(axis, axis < own_axes ? shape[axis] : 1);
    }
    const auto factor = [&] { return !usual && draw.one_in(6) ? shared() : common; };
    const bool adds = draw.one_in(3);
    const std::array<Shape, 8> shapes = {shape, shape, shape[axis_], shape[axis_], factor(), factor(), factor(), shape};
    has_ = {true,           adds,           !draw.one_in(4),        centred_ && draw.one_in(2),
            draw.one_in(2), draw.one_in(2), adds && draw.one_in(2), draw.one_in(2)};
    if (usual) keep_one_step(draw);
    for (std::size_t i = 0; i < shapes.size(); ++i) {
      // Quarters of at most 3, so that the residual's sum is exact in every dtype.
      if (has_[i]) tensors.push_back((ops::randint(25, shapes[i]) - 12).to(DType::f64) / 4);
    }
    gate_first_ = gate_first_ && has_[7];
    if (size_of(dtype) > 2 && !has_[1] && !gate_first_) {
      const int hardship = draw.below(4);
      tensors[0] = hardship == 0 ? tensors[0] + 10000 : tensors[0] * (hardship == 1 ? 0x1p100 : 1);
    }
  }

  Tensor with_options(const Tensors& given) const {
    const auto [x, residual, weight, bias, scale, shift, branch_scale, gate] = in_place(given);
    RowNormOptions options = {.eps = 0.1, .scale = scale, .shift = shift, .gate = gate, .gate_first = gate_first_};
    options.activation = activation_, options.branch_scale = branch_scale, options.dim = axis_;
    if (rotates_) options.cos = cos(angles(x)), options.sin = sin(angles(x));
    const Shape width = x.size(axis_);
    if (!residual.defined()) {
      return centred_ ? layer_norm(x, width, weight, bias, options) : rms_norm(x, width, weight, options);
    }
    const AddNormResult result = centred_ ? add_layer_norm(x, residual, width, weight, bias, options)
                                          : add_rms_norm(x, residual, width, weight, options);
    return result.out;
  }

  Tensor by_formula(const Tensors& given) const {
    const auto [x, residual, weight, bias, scale, shift, branch_scale, gate] = in_place(given);
    Tensor y = branch_scale.defined() ? x * branch_scale : x;
    if (residual.defined()) y = y + residual;
    y = (gate_first_ ? y * silu(gate) : y).transpose(axis_, -1);
    if (centred_) y = y - mean(y, -1, true);
    y = y / sqrt(mean(y * y, -1, true) + 0.1);
    if (weight.defined()) y = y * weight;
    y = (bias.defined() ? y + bias : y).transpose(axis_, -1);
    if (scale.defined()) y = y * (1 + scale);
    if (shift.defined()) y = y + shift;
    if (activation_ == Activation::silu) y = silu(y);
    if (gate.defined() && !gate_first_) y = y * silu(gate);
    return rotates_ ? ops::rotary(y, cos(angles(x)), sin(angles(x))) : y;
  }

  std::string text() const {
    return fmt::format("{} over axis {}, centred {}, tensors {:d}, gate first {}, silu {}, rotated {}",
                       tensors[0].shape(), axis_, centred_, fmt::join(has_, ""), gate_first_,
                       activation_ == Activation::silu, rotates_);
  }

  Tensors tensors;

 private:
  void keep_one_step(Draw& draw) {
    enum { none, silu, gate, rotary, scaled_add, steps };
    const int step = draw.below(steps);
    centred_ = step == scaled_add || (step == none && centred_);
    activation_ = step == silu ? Activation::silu : Activation::none;
    rotates_ = step == rotary;
    has_ = {true,
            step == scaled_add || (step == none && has_[1]),
            has_[2],
            centred_ && has_[3],
            has_[4],
            centred_ && has_[5],
            step == scaled_add,
            step == gate};
  }

  std::array<Tensor, 8> in_place(const Tensors& given) const {
    std::array<Tensor, 8> all;
    auto next = given.begin();
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = has_[i] ? *next++ : Tensor();
    return all;
  }
  static Tensor angles(const Tensor& x) {
    return arange(x.size(-2) * x.size(-1) / 2, {DType::f64, x.device()}).reshape({x.size(-2), -1});
  }

  bool centred_, gate_first_, rotates_ = false;
  int axis_ = 0;
  Activation activation_ = Activation::none;
  std::array<bool, 8> has_ = {};
};

void check_forms(Device device, bool usual) {
  GuardBytes guards(device);
  Draw draw;
  for (int trial = 0; trial < 300; ++trial) {
    const DType dtype = draw.dtype();
    const RowForm form(draw, dtype, usual);
    INFO(fmt::format("{} {}", dtype, form.text()));
    const auto with_options = [&](const Tensors& t) { return form.with_options(t); };
    const Tensors got = with_gradients(with_options, form.tensors, {dtype, device});
    const Tensors expected =
        with_gradients([&](const Tensors& t) { return form.by_formula(t); }, form.tensors, {DType::f64});
    // One rounding of the largest element, and the arithmetic before it.
    const double tolerance = std::array{1e-11, 1e-5, 0x1p-11 + 1e-5, 0x1p-8}.at(static_cast<std::size_t>(dtype));
    for (std::size_t i = 0; i < got.size(); ++i) {
      INFO("result or gradient " << i);
      const double error = max(abs(got[i].to(Device::cpu()) - expected[i])).item<double>();
      const double size = max(abs(expected[i])).item<double>();
      CHECK(error <= tolerance * (i == 1 ? size : std::max(size, 1.0)));
    }

    Tensors views;
    for (const Tensor& tensor : form.tensors) {
      const Tensor dense = tensor.to(dtype).to(device);
      views.push_back(usual ? draw.with_strided_rows(dense) : draw.scattered(dense));
    }
    CHECK(identical(with_gradients(with_options, views, {dtype, device}), got));
  }
}

}  // namespace

DEVICE_TEST("property: any choice of steps follows its formula, and its layout in memory changes no bit") {
  check_forms(device, false);
}

DEVICE_TEST("property: the usual forms follow their formulas, and the strides of their rows change no bit") {
  check_forms(device, true);
}

DEVICE_TEST("property: a norm whose x, dy and dx are strided rows has the bits of their contiguous copies") {
  GuardBytes guards(device);
  Draw draw;
  for (int trial = 0; trial < 100; ++trial) {
    const int64_t width = 8 * int64_t{1 + draw.below(2 << draw.below(12))};
    const Shape shape = {1 + draw.below(3), 1 + draw.below(int(2 + 40000 / width)), 1 + draw.below(4), width};
    const TensorOptions options = {draw.dtype(), device};
    const bool centred = draw.one_in(2), has_weight = !draw.one_in(4);
    INFO(fmt::format("{} {}, centred {}, weight {}", shape, options.dtype, centred, has_weight));
    const Tensor x = randn(shape, options), dy = randn(shape, options), values = randn(width, options);
    const auto results = [&](Tensor leaf, const Tensor& grad, const std::function<Tensor(const Tensor&)>& part) {
      leaf = leaf.detach().set_requires_grad();
      const Tensor weight = has_weight ? values.detach().set_requires_grad() : Tensor();
      Tape tape;
      const Tensor y = centred ? layer_norm(part(leaf), width, weight) : rms_norm(part(leaf), width, weight);
      tape.backward(y, grad);
      return Tensors{y, leaf.grad(), has_weight ? weight.grad() : y};
    };
    const Tensors expected = results(x, dy, std::identity());
    CHECK(identical(results(draw.with_strided_rows(x), draw.with_strided_rows(dy), std::identity()), expected));

    const int axis = draw.below(4);
    const auto middle_of_three = [&](const Tensor& t) {
      return cat({dy, t, dy}, axis).slice(axis, shape[axis], 2 * shape[axis]);
    };
    CHECK(identical(results(x, dy, middle_of_three), expected));

    const Tensor weight = has_weight ? values : Tensor(), view = draw.with_strided_rows(x);
    const Tensor y = empty(shape, options), dx = draw.with_strided_rows(y), dweight = empty(width, options);
    const auto [stats_bytes, workspace_bytes] =
        (centred ? kernels::layer_norm_sizes : kernels::rms_norm_sizes)(x, width, {});
    const Tensor stats = empty(stats_bytes, {DType::u8, device}), workspace = empty(workspace_bytes, stats.options());
    const kernels::RowNormGrads grads = {dx, has_weight ? dweight : Tensor()};
    if (centred) {
      kernels::layer_norm_forward(view, width, weight, {}, y, stats, workspace);
      kernels::layer_norm_backward(draw.with_strided_rows(dy), view, width, weight, {}, stats, grads, workspace);
    } else {
      kernels::rms_norm_forward(view, width, weight, y, stats, workspace);
      kernels::rms_norm_backward(draw.with_strided_rows(dy), view, width, weight, stats, grads, workspace);
    }
    CHECK(identical({y, dx, has_weight ? dweight : y}, expected));
  }
}
