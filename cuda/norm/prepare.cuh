// The small kernel that goes before the main one, if there is anything for it to do.
#pragma once

#include "cuda/norm/run.cuh"

namespace norma::gpu {

/// Each of its three jobs may be empty, and only rows have the last two.
struct Preparation {
  Norm norm;
  unsigned* exchange = nullptr;  // is emptied
  int64_t exchange_words = 0;
  std::uint16_t* padding_bits = nullptr;  // see padding_pitch
  int64_t padding_words = 0;
  Array weights = {}, biases = {};  // get `parameters` values, each of the norm's `repeats` times
  int64_t parameters = 0, repeats = 1;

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
    if (job.weights) job.weights.store_float(i, norm.weight.load_float<double>(source));
    if (job.biases) job.biases.store_float(i, norm.bias.load_float<double>(source));
  }
}

/// A preparation with only its first job. It gives `params` the memory for its exchange, if that goes through L2.
template <class Acc, class Job, class AnyPlan>
Preparation prepare_exchange(Queue& queue, NormParams<Job, AnyPlan>& params) {
  const Job& job = params.job;
  Preparation preparation{job};
  if (params.plan.strategy != Strategy::multi_block || params.plan.exchange.in_cluster) return preparation;
  const int64_t partials = job.rows() * params.plan.slices;
  preparation.exchange_words = job.centred ? PartialExchange<Acc, PartialOf<Job, Acc>, true>::words(partials)
                                           : PartialExchange<Acc, PartialOf<Job, Acc>, false>::words(partials);
  params.partials = preparation.exchange = queue.scratch<unsigned>(preparation.exchange_words);
  return preparation;
}

/// False if there is nothing to prepare.
static bool run_preparation(Queue& queue, const Preparation& preparation) {
  if (preparation.threads() == 0) return false;
  launch(queue, prepare, grid_for(preparation.threads()), preparation);
  return true;
}

}  // namespace norma::gpu
