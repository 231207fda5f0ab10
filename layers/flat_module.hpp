#pragma once

#include <map>
#include <norma/nn/module.hpp>
#include <set>
#include <string>

namespace norma::detail {

/// Everything in a module and its descendants, in the order of visit(), by full name.
struct FlatModule {
  enum class Role { parameter, buffer, statistic, unsaved_buffer };
  struct Entry {
    std::string name;
    Tensor tensor;
    Role role;
    bool repeats;  // an earlier entry has the same handle
  };

  NORMA_INTERNAL_API explicit FlatModule(nn::Module& root);

  std::vector<Entry> entries;
  std::vector<nn::Module*> modules;
  std::map<std::string, std::string> other_names;
  std::set<std::string> optional_names;
};

/// Whether the patterns choose a tensor that has all of these names.
bool is_chosen(const nn::Names& patterns, const std::vector<std::string>& names);

}  // namespace norma::detail
