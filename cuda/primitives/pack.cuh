// A few neighbouring elements, moved as one vector.
#pragma once

#include <cstring>
#include <numeric>

#include "cuda/primitives/device.cuh"

namespace norma::gpu {

template <class T, int V>
struct alignas(std::gcd(sizeof(T) * V, kPackBytes)) Pack {
  T e[V];

  NORMA_DEVICE T& operator[](int i) { return e[i]; }
  NORMA_DEVICE const T& operator[](int i) const { return e[i]; }
};

/// One bit for each element of a pack.
template <int V>
inline constexpr unsigned kAll = (1U << V) - 1;

template <int V, class Function>
NORMA_DEVICE auto make_pack(Function function) {
  Pack<decltype(function(0)), V> pack;
#pragma unroll
  for (int e = 0; e < V; ++e) pack[e] = function(e);
  return pack;
}

template <int V, class Function>
NORMA_DEVICE void each_element(Function function) {
#pragma unroll
  for (int e = 0; e != V; ++e) function(e);
}

/// A pack as it lies in memory. Two 16-bit elements share a word, and are converted together.
template <class T, int V>
inline constexpr bool kPaired = sizeof(T) == 2 && V % 2 == 0;
template <class T, int V>
using Raw = std::conditional_t<kPaired<T, V>, Pack<unsigned, (V + 1) / 2>, Pack<T, V>>;

template <class T, int V>
NORMA_DEVICE Raw<T, V> load_raw(const void* address) {
  return *static_cast<const Raw<T, V>*>(address);
}

/// For a pack of 16 bytes that must not push parameters out of L1.
template <class T, int V>
NORMA_DEVICE Raw<T, V> load_once(const T* global) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(global));
  Raw<T, V> raw;
  memcpy(&raw, &v, sizeof raw);
  return raw;
}

/// The same pack. The compiler must widen it again for this use, and cannot keep wide values in twice the registers.
template <class T, int V>
NORMA_DEVICE Raw<T, V> anew(Raw<T, V> raw) {
  if constexpr (kPaired<T, V>) each_element<V / 2>([&](int word) { asm volatile("" : "+r"(raw[word])); });
  return raw;
}

template <class Acc, class T, int V>
NORMA_DEVICE Pack<Acc, V> widen(const Raw<T, V>& raw) {
  return make_pack<V>([&](int e) {
    if constexpr (!kPaired<T, V>) {
      return convert<Acc>(raw[e]);
    } else if constexpr (std::is_same_v<T, BF16>) {
      return convert<Acc>(__uint_as_float(e % 2 == 0 ? raw[e / 2] << 16 : raw[e / 2] & 0xffff0000U));
    } else {
      return convert<Acc>(F16{static_cast<std::uint16_t>(raw[e / 2] >> (e % 2 * 16))});
    }
  });
}

template <class T, class Acc, int V>
NORMA_DEVICE Raw<T, V> narrow(const Pack<Acc, V>& values) {
  if constexpr (!kPaired<T, V>) {
    return make_pack<V>([&](int e) { return convert<T>(values[e]); });
  } else {
    return make_pack<V / 2>([&](int word) -> unsigned {
      const Acc low = values[2 * word];
      const Acc high = values[2 * word + 1];
      if constexpr (!std::is_same_v<Acc, float>) {
        return convert<T>(low).bits | unsigned{convert<T>(high).bits} << 16;
      } else if constexpr (std::is_same_v<T, BF16>) {
        const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
        return reinterpret_cast<const unsigned&>(pair);
      } else {
        const __half2 pair = __floats2half2_rn(low, high);
        return reinterpret_cast<const unsigned&>(pair);
      }
    });
  }
}

template <class Acc, class T, int V>
NORMA_DEVICE Pack<Acc, V> load_pack(const void* address) {
  return widen<Acc, T, V>(load_raw<T, V>(address));
}

/// The same address. The compiler must now keep it in registers, and not work it out again in each turn of a loop.
template <class T>
NORMA_DEVICE T* keep_in_register(T* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

enum class Space { global, shared };

/// Writes the elements that `valid` has a bit for.
template <class T, int V, Space Where = Space::global>
NORMA_DEVICE void store_raw(T* address, const Raw<T, V>& raw, unsigned valid = kAll<V>) {
  if (valid == kAll<V>) {
    // Left to itself, the compiler splits this into one store for each word. L1 is kept for parameters.
    if constexpr (sizeof raw == 16) {
      uint4 v;
      memcpy(&v, &raw, sizeof v);
      if constexpr (Where == Space::shared) {
        asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(address)), "r"(v.x), "r"(v.y),
                     "r"(v.z), "r"(v.w)
                     : "memory");
      } else {
        asm volatile("st.global.L1::no_allocate.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(v.x), "r"(v.y),
                     "r"(v.z), "r"(v.w));
      }
    } else if constexpr (sizeof raw == 8 && Where == Space::global) {
      uint2 v;
      memcpy(&v, &raw, sizeof v);
      asm volatile("st.global.L1::no_allocate.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(v.x), "r"(v.y));
    } else {
      *reinterpret_cast<Raw<T, V>*>(address) = raw;
    }
    // Short packs have their edges in every warp, which predicated stores keep together.
    if (V > 4) return;
    valid = 0;
  }
  each_element<V>([&](int e) {
    if ((valid >> e & 1) == 0) return;
    if constexpr (kPaired<T, V>) {
      address[e] = T{static_cast<std::uint16_t>(raw[e / 2] >> (e % 2 * 16))};
    } else {
      address[e] = raw[e];
    }
  });
}

template <class T, class Acc, int V>
NORMA_DEVICE void store_pack(T* address, const Pack<Acc, V>& values, unsigned valid = kAll<V>) {
  store_raw<T, V>(address, narrow<T>(values), valid);
}

/// Sets the elements that `bits` names to zero, NaN too.
template <class Acc, int V>
NORMA_DEVICE void clear(Pack<Acc, V>& values, unsigned bits) {
  if (bits == 0) return;
  each_element<V>([&](int e) { values[e] = (bits >> e & 1) != 0 ? Acc{0} : values[e]; });
}

}  // namespace norma::gpu
