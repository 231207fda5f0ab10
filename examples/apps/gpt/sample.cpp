#include "examples/apps/gpt/sample.hpp"

#include <utility>

#include "examples/apps/trainer/escape.hpp"

namespace example {
namespace {

using namespace norma;

char next_byte(const Gpt& model, const std::string& seen, double temperature, Device device) {
  const Tensor bytes = from_blob(seen.data(), {1, seen.size()}, {DType::u8}).to(DType::i64).to(device);
  const Tensor logits = model(bytes).slice(1, -1, bytes.size(1)).reshape(-1).to(DType::f64);
  // The largest of the logits plus Gumbel noise is a draw from their softmax.
  const Tensor noise = -log(-log(rand(Gpt::kSymbols, logits.options())));
  return static_cast<char>(argmax(logits + noise * temperature, 0).item<int>());
}

void print_line(std::string line) {
  if (line.ends_with('\r')) line.pop_back();  // of a text with Windows line ends
  print_now(printable_lines(line) + '\n');
}

}  // namespace

void print_sample(const Gpt& model, int64_t context, const Sampling& sampling, const Program& program) {
  manual_seed(program.options.seed);
  std::string seen = sampling.before + sampling.prompt;
  if (seen.empty()) seen.push_back('\n');
  std::string line = sampling.prompt;
  for (int64_t count = 0; count < sampling.length; ++count) {
    if (std::ssize(seen) > context) seen.erase(0, seen.size() - context);
    seen += next_byte(model, seen, sampling.temperature, program.device());
    if (seen.back() == '\n') {
      print_line(std::exchange(line, ""));
    } else {
      line += seen.back();
    }
  }
  if (!line.empty()) print_line(line);
}

}  // namespace example
