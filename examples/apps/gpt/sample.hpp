#pragma once

#include "examples/apps/models/gpt.hpp"
#include "examples/apps/trainer/program.hpp"

namespace example {

struct Sampling {
  std::string before;  // the model reads this before the prompt, but it is not printed
  std::string prompt;
  std::int64_t length = 400;
  double temperature = 0.8;
};

/// Prints the prompt and what the model adds to it, a line at a time. The same --seed gives the same text.
void print_sample(const Gpt& model, std::int64_t context, const Sampling& sampling, const Program& program);

}  // namespace example
