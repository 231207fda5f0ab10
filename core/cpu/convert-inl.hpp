// Runs of elements to and from the type that arithmetic uses. Highway includes this once for each target.
#if defined(NORMA_CPU_CONVERT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef NORMA_CPU_CONVERT_INL
#undef NORMA_CPU_CONVERT_INL
#else
#define NORMA_CPU_CONVERT_INL
#endif

#include <hwy/highway.h>

#include "core/cpu/kernels.hpp"

HWY_BEFORE_NAMESPACE();
namespace norma::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// The compiler vectorises this loop. Highway 1.0.3 truncates to bf16, and its f16 conversion is right for NaN and
/// infinity only where it is one instruction, so only that one is used.
template <class To, class From>
HWY_NOINLINE void convert_run(const From* HWY_RESTRICT from, int64_t count, To* HWY_RESTRICT to) {
  int64_t i = 0;
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  const hn::ScalableTag<float> wide;
  const hn::Rebind<hwy::float16_t, decltype(wide)> half;
  const auto lanes = static_cast<int64_t>(hn::Lanes(wide));
  if constexpr (std::is_same_v<From, F16> && std::is_same_v<To, float>) {
    for (; i + lanes <= count; i += lanes) {
      hn::StoreU(hn::PromoteTo(wide, hn::LoadU(half, reinterpret_cast<const hwy::float16_t*>(from + i))), wide, to + i);
    }
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, F16>) {
    for (; i + lanes <= count; i += lanes) {
      hn::StoreU(hn::DemoteTo(half, hn::LoadU(wide, from + i)), half, reinterpret_cast<hwy::float16_t*>(to + i));
    }
  }
#endif
  for (; i < count; ++i) to[i] = convert<To>(from[i]);
}

/// `count` values of type A: the source's own memory if that is what it holds, else `buffer`.
template <class A>
HWY_INLINE const A* widen(Array source, int64_t count, A* buffer, int64_t stride = 1) {
  if (source.dtype == dtype_of<A>() && stride == 1) return source.as<A>();
  with_type(source.dtype, [&]<class T>(T /*type*/) HWY_ATTR {
    if (stride == 1) return convert_run(source.as<T>(), count, buffer);
    for (int64_t i = 0; i < count; ++i) buffer[i] = convert<A>(source.as<T>()[i * stride]);
  });
  return buffer;
}

/// Where to compute values that narrow() will then deliver to `target`.
template <class A>
HWY_INLINE A* place_for(Array target, A* buffer, int64_t stride = 1) {
  return target.dtype == dtype_of<A>() && stride == 1 ? target.as<A>() : buffer;
}

template <class A>
HWY_INLINE void narrow(const A* values, int64_t count, Array target, int64_t stride = 1) {
  if (values == target.data) return;
  with_type(target.dtype, [&]<class T>(T /*type*/) HWY_ATTR {
    if (stride == 1) return convert_run(values, count, target.as<T>());
    for (int64_t i = 0; i < count; ++i) target.as<T>()[i * stride] = convert<T>(values[i]);
  });
}

}  // namespace norma::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
