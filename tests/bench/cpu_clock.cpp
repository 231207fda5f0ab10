#include <algorithm>
#include <chrono>

#include "tests/bench/clock.hpp"

namespace bench {
namespace {

class CpuClock final : public Clock {
 public:
  double time(const std::function<void()>& prepare, const std::function<void()>& body, int rounds) override {
    std::vector<double> times;
    for (int round = 0; round <= rounds; ++round) {
      prepare();
      const auto start = std::chrono::steady_clock::now();
      body();
      const std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;
      if (round > 0) times.push_back(taken.count());
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
  }

  void stream(const norma::Tensor& a, const norma::Tensor& b, const norma::Tensor& out) override {
    const auto* first = static_cast<const std::uint64_t*>(a.data_ptr());
    const auto* second = static_cast<const std::uint64_t*>((b.defined() ? b : a).data_ptr());
    auto* result = static_cast<std::uint64_t*>(out.data_ptr());
    const std::int64_t words = a.numel() * size_of(a.dtype()) / 8;
#pragma omp parallel for simd if (parallel : words > 8192)
    for (std::int64_t i = 0; i < words; ++i) result[i] = first[i] + second[i];
  }
};

}  // namespace

std::unique_ptr<Clock> cpu_clock() { return std::make_unique<CpuClock>(); }

}  // namespace bench
