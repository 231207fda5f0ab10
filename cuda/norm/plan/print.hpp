// What the printers of the plans share.
#pragma once

#include <ostream>

#include "cuda/norm/plan/plan.hpp"

namespace norma::gpu {

struct Field {
  const char* name;
  int64_t value;
};

#define FIELD(of, name) \
  Field { #name, (of).name }

/// Leaves out the fields that are zero or false, and a line that has no others.
void print_line(std::ostream& out, const char* title, std::initializer_list<Field> fields);
void print_common(std::ostream& out, const Plan& plan);
const char* name_of(Strategy strategy);

}  // namespace norma::gpu
