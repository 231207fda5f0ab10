#include "tests/support/norm_check.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <ostream>
#include <tuple>

#include "core/tensor/tensor_impl.hpp"
#include "tests/reference/norm.hpp"

namespace checks {
namespace {

using reference::Value;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// A tensor's elements on the host, in their own dtype.
class Host {
 public:
  explicit Host(const Tensor& tensor)
      : tensor_(tensor.defined() ? tensor.detach().to(Device::cpu()).contiguous() : tensor),
        array_(detail::array_of(tensor_)) {}
  explicit operator bool() const { return tensor_.defined(); }
  DType dtype() const { return array_.dtype; }
  double operator[](int64_t index) const { return array_.load<double>(index); }

 private:
  Tensor tensor_;
  backend::Array array_;
};

double rounded(double value, DType dtype) {
  return backend::with_float_type(
      dtype, [&](auto type) { return backend::convert<double>(backend::convert<decltype(type)>(value)); });
}

/// One unit in the last place for a 16-bit type. For a wider one, only the step between its subnormals.
double last_place(double value, DType dtype) {
  if (size_of(dtype) > 2) return dtype == DType::f32 ? 0x1p-149 : 0x1p-1074;
  const auto power = std::bit_cast<double>(std::bit_cast<std::uint64_t>(value) & 0x7ff0000000000000U);
  return dtype == DType::f16 ? std::max(power * 0x1p-10, 0x1p-24) : std::max(power * 0x1p-7, 0x1p-133);
}

/// Where the elements of each group are. x is [samples, positions, groups, channels] if `columns`, and otherwise
/// [samples, groups, channels, positions].
struct Grouping {
  int64_t samples = 1, groups = 1, channels = 1, positions = 1;
  bool columns = false;

  explicit Grouping(const NormCase& c) {
    const int rank = c.shape.rank();
    const auto product = [&](int first, int last) {
      return Shape(c.shape.begin() + first, c.shape.begin() + last).numel();
    };
    if (c.kind == Kind::layer || c.kind == Kind::rms) {
      samples = product(0, rank - c.arg);
      channels = product(rank - c.arg, rank);
    } else if (c.kind == Kind::group) {
      samples = c.shape[0];
      groups = c.arg;
      channels = c.shape[c.channel_axis()] / groups;
      positions = c.channels_last ? product(1, rank - 1) : product(2, rank);
      columns = c.channels_last;
    } else if (c.arg == kWholeTensor) {
      positions = c.shape.numel();
    } else {
      const int axis = (c.arg + rank) % rank;
      const bool is_weight = c.kind == Kind::weight;
      (is_weight ? positions : samples) = product(0, axis);
      (is_weight ? groups : positions) = c.shape[axis];
      (is_weight ? channels : groups) = product(axis + 1, rank);
      columns = true;
    }
  }

  /// Calls visit(index in x, channel among all, index in the mask) for each element of a group.
  template <class Visit>
  void each_element(int64_t row, Visit visit) const {
    const int64_t sample = row / groups;
    const int64_t first = row % groups * channels;
    for (int64_t channel = first; channel < first + channels; ++channel) {
      for (int64_t position = 0; position < positions; ++position) {
        visit(columns ? (sample * positions + position) * groups * channels + channel
                      : (sample * groups * channels + channel) * positions + position,
              channel, sample * positions + position);
      }
    }
  }
};

reference::Formula formula_of(const NormCase& c) {
  const double rms_eps = c.residual.value_or(c.dtype) == DType::f64 ? 0x1p-52 : 0x1p-23;
  const std::array default_eps = {1e-5, rms_eps, 1e-6, 1e-12, 0.0, 1e-5};
  const bool centred = c.kind == Kind::layer || c.kind == Kind::group;
  return {centred,
          centred || c.kind == Kind::rms,
          c.kind == Kind::normalize,
          c.eps.value_or(default_eps.at(int(c.kind))),
          c.silu,
          c.zero_padding,
          c.memory_efficient};
}

/// One result tensor, and the worst of its elements so far.
class Judge {
 public:
  Judge(const char* name, const Tensor& got, const Tensor* other, bool doubles)
      : name_(name),
        got_(got),
        other_(other != nullptr ? *other : Tensor()),
        relative_(doubles && got_.dtype() == DType::f64 ? 1e-12 : 1e-5) {}

  void see(int64_t index, Value expected) {
    if (!got_) return;
    const double got = got_[index];
    const double tolerance =
        relative_ * (std::abs(expected.value) + expected.size) + last_place(expected.value, got_.dtype());
    const double against = other_ ? other_[index] : expected.value;
    double share = std::abs(got - against) / (other_ ? 2 * tolerance : tolerance);
    if (!std::isfinite(got) || !std::isfinite(against)) {
      // An overflow must be the right one. Where the reference is NaN, any result that is not finite will do.
      const bool agrees = std::isfinite(against) ? got == rounded(against, got_.dtype()) : !std::isfinite(got);
      share = agrees ? 0 : kInfinity;
    }
    if (share > worst_) std::tie(worst_, index_, shown_) = std::tuple(share, index, std::pair(got, against));
  }

  void report(Verdict& verdict, double& field) const {
    if (worst_ > verdict.worst()) {
      verdict.worst_place = fmt::format("{}[{}] is {}, not {}", name_, index_, shown_.first, shown_.second);
    }
    field = std::max(field, worst_);
  }

 private:
  const char* name_;
  Host got_, other_;
  double relative_, worst_ = 0;
  int64_t index_ = 0;
  std::pair<double, double> shown_;
};

struct ParameterSum {
  long double total = 0, size_squared = 0;
  void add(Value term) { *this = {total + term.value, size_squared + term.size * term.size}; }
  void add(ParameterSum other) { *this = {total + other.total, size_squared + other.size_squared}; }
  Value value() const { return {static_cast<double>(total), static_cast<double>(std::sqrt(size_squared))}; }
};

/// Says what is wrong with which results exist, or with their shapes and dtypes.
std::string structure_error(const NormCase& c, const NormInputs& in, const NormOutputs& out) {
  const bool any_flow = c.uses_out || c.uses_sum;
  const auto grad_like = [&](const Tensor& input, unsigned bit, bool flows) {
    return flows && (c.frozen & bit) == 0 ? input : Tensor();
  };
  const NormOutputs like{in.dy,
                         in.residual,
                         grad_like(in.x, 1, any_flow),
                         grad_like(in.weight, 2, c.uses_out),
                         grad_like(in.bias, 4, c.uses_out),
                         grad_like(in.residual, 8, any_flow)};
  const auto describe = [](const Tensor& t) {
    return t.defined() ? fmt::format("{} {}", t.dtype(), t.shape()) : "undefined";
  };
  for (std::size_t i = 0; i < like.all().size(); ++i) {
    const std::string got = describe(out.all()[i]);
    if (got != describe(like.all()[i])) return fmt::format("result {} is {}, not {}", i, got, describe(like.all()[i]));
  }
  return {};
}

}  // namespace

double Verdict::worst() const { return std::max({y, sum, dx, dweight, dbias}); }

std::ostream& operator<<(std::ostream& out, const Verdict& v) {
  return out << fmt::format("shares of tolerance: y {:.2g}, sum {:.2g}, dx {:.2g}, dweight {:.2g}, dbias {:.2g}; {}",
                            v.y, v.sum, v.dx, v.dweight, v.dbias, v.worst_place);
}

Verdict compare(const NormCase& c, const NormInputs& in, const NormOutputs& out, const NormOutputs* other) {
  if (std::string error = structure_error(c, in, out); !error.empty()) return {.y = kInfinity, .worst_place = error};
  const Grouping grouping(c);
  const reference::Formula formula = formula_of(c);
  const Host x(in.x), weight(in.weight), bias(in.bias), residual(in.residual), mask(in.mask), dy(in.dy), dsum(in.dsum);
  const Host rounded_y(c.memory_efficient ? out.y : Tensor());
  const auto judge = [&](const char* name, Tensor NormOutputs::*result) {
    return Judge(name, out.*result, other != nullptr ? &(other->*result) : nullptr,
                 c.residual.value_or(c.dtype) == DType::f64);
  };
  const std::array all_judges = {judge("y", &NormOutputs::y), judge("sum", &NormOutputs::sum),
                                 judge("dx", &NormOutputs::dx), judge("dresidual", &NormOutputs::dresidual)};
  const int64_t parameters = weight || bias ? c.parameter_shape().numel() : 0;
  const int64_t channels_per_parameter = c.kind == Kind::weight ? std::max<int64_t>(grouping.channels, 1) : 1;
  const auto parameter_of = [&](int64_t channel) {
    return c.kind == Kind::weight ? channel / channels_per_parameter : channel;
  };
  std::vector<ParameterSum> dweights(parameters), dbiases(parameters);
  Verdict verdict;

#pragma omp parallel if (c.shape.numel() > 100000 && parameters < 1000000)
  {
    auto judges = all_judges;
    std::vector<ParameterSum> own_dweights(parameters), own_dbiases(parameters);
    std::vector<reference::Element> group;
#pragma omp for
    for (int64_t row = 0; row < grouping.samples * grouping.groups; ++row) {
      group.clear();
      grouping.each_element(row, [&](int64_t at, int64_t channel, int64_t position) {
        group.push_back({.x = residual ? rounded(x[at] + residual[at], residual.dtype()) : x[at],
                         .dy = c.uses_out ? dy[at] : 0,
                         .weight = weight ? weight[parameter_of(channel)] + c.weight_offset : 1,
                         .bias = bias ? bias[channel] : 0,
                         .rounded_y = rounded_y ? rounded_y[at] : 0,
                         .padded = mask && mask[position] != 0});
      });
      reference::normalise(formula, group);
      auto element = group.cbegin();
      grouping.each_element(row, [&](int64_t at, int64_t channel, int64_t /*position*/) {
        const reference::Element& e = *element++;
        const double added = dsum && c.uses_sum ? dsum[at] : 0;
        const Value dx{e.dx.value + added, e.dx.size + std::abs(added)};
        judges[0].see(at, e.y);
        judges[1].see(at, {e.x, 0});
        judges[2].see(at, dx);
        judges[3].see(at, dx);
        if (weight) own_dweights[parameter_of(channel)].add(e.dweight);
        if (bias) own_dbiases[channel].add(e.dbias);
      });
    }
#pragma omp critical
    {
      const std::array fields = {&verdict.y, &verdict.sum, &verdict.dx, &verdict.dx};
      for (std::size_t i = 0; i < judges.size(); ++i) judges[i].report(verdict, *fields[i]);
      for (int64_t i = 0; i < parameters; ++i) {
        dweights[i].add(own_dweights[i]);
        dbiases[i].add(own_dbiases[i]);
      }
    }
  }

  Judge dweight = judge("dweight", &NormOutputs::dweight);
  Judge dbias = judge("dbias", &NormOutputs::dbias);
  for (int64_t i = 0; i < parameters; ++i) {
    dweight.see(i, dweights[i].value());
    dbias.see(i, dbiases[i].value());
  }
  dweight.report(verdict, verdict.dweight);
  dbias.report(verdict, verdict.dbias);
  return verdict;
}

Verdict verify_samples(const NormCase& c, NormInputs inputs, int64_t count) {
  count = std::max<int64_t>(count, 2);
  if (!c.has_samples() || count >= c.shape[0]) return verify(c, inputs);
  std::vector<int64_t> samples(count);
  std::vector<bool> kept(c.shape[0]);
  for (int64_t i = 0; i < count; ++i) kept[samples[i] = i * (c.shape[0] - 1) / (count - 1)] = true;
  Shape column = c.shape[0];
  while (column.rank() < c.shape.rank()) column.push_back(1);
  inputs.dy = where(from_vector(kept, column).to(inputs.x.device()), inputs.dy, 0);

  NormOutputs outputs = run(c, inputs);
  const Tensor indices = from_vector(samples, count).to(inputs.x.device());
  for (Tensor* tensor : {&inputs.x, &inputs.residual, &inputs.mask, &inputs.dy, &inputs.dsum, &outputs.y, &outputs.sum,
                         &outputs.dx, &outputs.dresidual}) {
    if (tensor->defined()) *tensor = index_select(*tensor, 0, indices);
  }
  NormCase part = c;
  part.shape = c.shape.with(0, count);
  return compare(part, inputs, outputs);
}

}  // namespace checks
