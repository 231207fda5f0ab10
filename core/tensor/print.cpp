#include <ostream>

#include "core/tensor/tensor_impl.hpp"

namespace norma {
namespace {

constexpr std::int64_t kFullLimit = 1000;  // a larger tensor shows only the ends of each axis
constexpr std::int64_t kEnds = 3;

std::string element_text(const backend::Array& element) {
  if (element.dtype == DType::boolean) return element.load<std::int64_t>(0) != 0 ? "true" : "false";
  if (is_floating(element.dtype)) return fmt::format("{:.6g}", element.load<double>(0));
  return fmt::format("{}", element.load<std::int64_t>(0));
}

void print_axis(std::ostream& out, const Tensor& tensor, int axis, const backend::Array& first) {
  if (axis == tensor.rank()) {
    out << element_text(first);
    return;
  }
  const std::string separator = axis + 1 == tensor.rank() ? ", " : ",\n" + std::string(axis + 1, ' ');
  const std::int64_t size = tensor.size(axis);
  out << '[';
  for (std::int64_t i = 0; i < size; ++i) {
    if (i > 0) out << separator;
    if (i == kEnds && size > 2 * kEnds && tensor.numel() > kFullLimit) {
      out << "..." << separator;
      i = size - kEnds;
    }
    print_axis(out, tensor, axis + 1, first + i * tensor.stride(axis));
  }
  out << ']';
}

}  // namespace

std::ostream& operator<<(std::ostream& out, DType dtype) {
  constexpr std::array kNames = {"f64", "f32", "f16", "bf16", "i64", "i32", "u8", "boolean"};
  return out << kNames.at(static_cast<std::size_t>(dtype));
}

std::ostream& operator<<(std::ostream& out, Device device) {
  return out << (device.is_cuda() ? fmt::format("cuda:{}", device.index()) : "cpu");
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  return out << fmt::format("[{}]", fmt::join(shape.begin(), shape.end(), ", "));
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  if (!tensor.defined()) return out << "undefined tensor";
  out << tensor.dtype() << ' ' << tensor.shape() << " on " << tensor.device() << '\n';
  if (tensor.numel() == 0) return out << "[]";
  const Tensor host = tensor.detach().to(Device::cpu());
  print_axis(out, host, 0, detail::array_of(host));
  return out;
}

}  // namespace norma
