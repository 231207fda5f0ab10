// The small kernel that goes before a norm's main one, if there is anything for it to do.
#pragma once

#include "cuda/norm/exchange.cuh"
#include "cuda/norm/params.cuh"

namespace norma::gpu {

/// Each of its three jobs may be empty.
struct Preparation {
  Norm norm;
  unsigned* exchange = nullptr;  // is emptied
  int64_t exchange_words = 0;
  std::uint16_t* padding_bits = nullptr;  // see padding_pitch
  int64_t padding_words = 0;
  Array weights = {}, biases = {};  // get `parameters` values, each of the norm's `repeats` times
  int64_t parameters = 0, repeats = 1;
  int64_t shifted_pitch = 0;  // see ParameterPlan
  int shifts = 1;
  double offset = 0;  // for the weights

  int64_t threads() const { return std::max({exchange_words, padding_words, parameters}); }
};

static __global__ void prepare(const __grid_constant__ Preparation job) {
  wait_for_earlier_kernels();
  const Norm& norm = job.norm;
  for (int64_t i = global_thread(); i < job.exchange_words; i += global_threads()) job.exchange[i] = kEmptyWord;
  for (int64_t i = global_thread(); i < job.padding_words; i += global_threads()) {
    const int64_t sample = i / padding_pitch(norm);
    const int64_t first = (i - sample * padding_pitch(norm) - 1) * 8;
    unsigned word = 0;
#pragma unroll
    for (int bit = 0; bit < 16; ++bit) {
      const bool inside = first + bit >= 0 && first + bit < norm.positions;
      if (inside && norm.padding[sample * norm.positions + first + bit] != 0) word |= 1U << bit;
    }
    job.padding_bits[i] = static_cast<std::uint16_t>(word);
  }
  for (int64_t i = global_thread(); i < job.parameters; i += global_threads()) {
    const int64_t source = job.repeats == 1 ? i : i / job.repeats;
    const auto copy = [&](Array target, double value) {
      with_float_type(target.dtype, [&](auto type) {
        auto* place = target.as<decltype(type)>() + i + (job.shifted_pitch != 0 ? job.shifts : 0);
        const auto converted = convert<decltype(type)>(value);
        for (int shift = 0; shift < job.shifts; ++shift) place[shift * (job.shifted_pitch - 1)] = converted;
      });
    };
    if (job.weights) copy(job.weights, norm.weight.load_float<double>(source) + job.offset);
    if (job.biases) copy(job.biases, norm.bias.load_float<double>(source));
  }
}

}  // namespace norma::gpu
