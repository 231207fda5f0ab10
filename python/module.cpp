// The module norma_torch._C. An eager call comes straight here, since `torch.ops` would take as long as a small norm.
#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>
#include <torch/csrc/jit/frontend/tracer.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <algorithm>

#include "python/call.hpp"
#include "python/tensors.hpp"

namespace norma::pytorch {
namespace {

bool is_plain_tensor(PyObject* object) {
  if (!THPVariable_CheckExact(object)) return false;
  const at::Tensor& tensor = THPVariable_Unpack(object);
  return (tensor.is_cpu() || (NORMA_HAS_CUDA && tensor.is_cuda())) && tensor.layout() == at::kStrided &&
         (tensor.key_set() & at::kTensorSubclassLike).empty() && !tensor.is_nested() && tensor.dim() <= kMaxRank &&
         !tensor._fw_grad(0).defined();
}

int index_named(PyObject* keyword) {
  const std::string_view name = PyUnicode_AsUTF8(keyword);
  const auto found = std::ranges::find(arguments(), name, &c10::Argument::name);
  if (found == arguments().end()) throw py::type_error(c10::str("got an unexpected keyword argument '", name, "'"));
  return static_cast<int>(found - arguments().begin());
}

/// `toIValue` takes longer than the kernel for the arguments that each call has.
c10::IValue converted(PyObject* value, int index) {
  if (index == Call::eps && PyFloat_CheckExact(value)) return PyFloat_AS_DOUBLE(value);
  if (index == Call::sizes && PyTuple_Check(value) && PyTuple_GET_SIZE(value) <= 1) {
    c10::impl::GenericList sizes(c10::SymIntType::get());
    if (PyTuple_GET_SIZE(value) == 1) sizes.push_back(py::cast<int64_t>(PyTuple_GET_ITEM(value, 0)));
    return sizes;
  }
  if (index == Call::kind && PyUnicode_CheckExact(value)) return std::string_view(PyUnicode_AsUTF8(value));
  if (index == Call::out_dtype && THPDtype_Check(value)) return reinterpret_cast<THPDtype*>(value)->scalar_type;
  return torch::jit::toIValue(value, arguments()[index].real_type());
}

/// Nothing if a value is not of its argument's plain type, as a tensor's subclass or the proxy of a tracer is not.
std::optional<Call> parse(PyObject* const* values, Py_ssize_t positional, PyObject* keywords) {
  static const Call defaults = [] {
    Call call;
    std::ranges::transform(arguments(), call.values.begin(),
                           [](const auto& argument) { return argument.default_value().value_or(c10::IValue()); });
    return call;
  }();
  if (positional <= Call::first_tensor || positional > Call::kCount)
    throw py::type_error("norm: needs a kind, sizes, eps and x");
  std::optional<Call> call = defaults;
  const Py_ssize_t count = positional + (keywords != nullptr ? PyTuple_GET_SIZE(keywords) : 0);
  for (int i = 0; i < count; ++i) {
    const int index = i < positional ? i : index_named(PyTuple_GET_ITEM(keywords, i - positional));
    const bool is_tensor = (index >= Call::first_tensor && index < Call::out_dtype) ||
                           (index >= Call::running_mean && index < Call::momentum);
    if (values[i] == Py_None && index > Call::first_tensor) continue;
    if (is_tensor && !is_plain_tensor(values[i])) return {};
    try {
      call->values[index] = is_tensor ? THPVariable_Unpack(values[i]) : converted(values[i], index);
    } catch (const py::cast_error&) {
      return {};
    }
  }
  return call;
}

/// Whether the kernels lack nothing that is asked of the call.
bool has_kernels(const Call& call, bool is_watched) {
  if (torch::jit::tracer::isTracing() ||
      c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode)) {
    return false;
  }
  for (int role = Role::cos; role < Role::kCount; ++role) {
    if (!call.has(role)) continue;
    const at::Tensor& tensor = call.input(role).toTensor();
    if (tensor.requires_grad() && at::GradMode::is_enabled()) return false;
    if (role >= Role::running_mean && (is_watched || !is_element_aligned(tensor))) return false;
  }
  return true;
}

/// y, or y and the sum. None if it is for PyTorch's operations, as with `Tries` is a call that Norma refuses.
template <bool Tries>
PyObject* norm(PyObject* /*module*/, PyObject* const* values, Py_ssize_t positional, PyObject* keywords) {
  HANDLE_TH_ERRORS
  std::optional<Call> call = parse(values, positional, keywords);
  const bool is_watched = c10::impl::dispatch_mode_enabled();
  if (!call || !has_kernels(*call, is_watched)) Py_RETURN_NONE;
  Tensors results;
  try {
    const py::gil_scoped_release no_gil;
    results = differentiable(std::move(*call), !is_watched);
  } catch (const Refusal&) {
    if (!Tries) throw;
    Py_RETURN_NONE;
  }
  return results.size() == 1 ? THPVariable_Wrap(std::move(results[0]))
                             : py::make_tuple(results[0], results[1]).release().ptr();
  END_HANDLE_TH_ERRORS
}

template <bool Tries>
PyMethodDef method(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(norm<Tries>)), METH_FASTCALL | METH_KEYWORDS,
          nullptr};
}

}  // namespace

const std::vector<c10::Argument>& arguments() {
  static const auto schema = torch::jit::parseSchema(c10::str("norm(", kArguments, ", ", kState, ") -> Tensor[]"));
  return schema.arguments();
}

}  // namespace norma::pytorch

// NOLINTNEXTLINE(readability-identifier-naming, bugprone-reserved-identifier): Python asks for this name
PyMODINIT_FUNC PyInit__C() {
  using norma::pytorch::method;
  static std::array<PyMethodDef, 3> methods = {method<false>("norm"), method<true>("try_norm"), PyMethodDef{}};
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "norma_torch._C", nullptr, -1, methods.data()};
  return PyModule_Create(&module);
}
