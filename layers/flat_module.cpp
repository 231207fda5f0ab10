#include "layers/flat_module.hpp"

#include <fnmatch.h>

#include <algorithm>

#include "core/base/setting.hpp"
#include "core/tensor/tensor_impl.hpp"

namespace norma::detail {
namespace {

class Collector final : public nn::Visitor {
 public:
  explicit Collector(FlatModule& flat) : inventory_(flat) {}

  void parameter(std::string_view name, Tensor& tensor) override { add(name, tensor, FlatModule::Role::parameter); }
  void buffer(std::string_view name, Tensor& tensor, bool persistent) override {
    add(name, tensor, persistent ? FlatModule::Role::buffer : FlatModule::Role::unsaved_buffer);
  }
  void statistic(std::string_view name, Tensor& tensor) override { add(name, tensor, FlatModule::Role::statistic); }
  void alias(std::string_view name, std::string_view other_name) override {
    inventory_.other_names[full(name)] = full(other_name);
  }
  void optional(std::string_view name) override { inventory_.optional_names.insert(full(name)); }
  void module(std::string_view name, nn::Module& child) override {
    const Setting inside(prefix_, name.empty() ? prefix_ : full(name) + ".");
    inventory_.modules.push_back(&child);
    child.visit(*this);
  }

 private:
  std::string full(std::string_view name) const { return prefix_ + std::string(name); }

  void add(std::string_view name, const Tensor& tensor, FlatModule::Role role) {
    if (!tensor.defined()) return;
    if (!names_.insert(full(name)).second) {
      fail("Module::visit: got the name {:?} twice, but each tensor needs its own", full(name));
    }
    if (role == FlatModule::Role::parameter && !tensor.impl().is_listed) tensor.impl().is_listed = true;
    inventory_.entries.push_back({full(name), tensor, role, !seen_.insert(&tensor.impl()).second});
  }

  FlatModule& inventory_;
  std::string prefix_;
  std::set<std::string> names_;
  std::set<const TensorImpl*> seen_;
};

}  // namespace

FlatModule::FlatModule(nn::Module& root) { Collector(*this).module("", root); }

bool is_chosen(const nn::Names& patterns, const std::vector<std::string>& names) {
  bool chosen = !patterns.empty() && patterns[0].starts_with('!');
  for (const std::string& pattern : patterns) {
    const bool excludes = pattern.starts_with('!');
    const std::string own = pattern.substr(excludes ? 1 : 0), below = own + (own.ends_with('.') ? "*" : ".*");
    const auto fits = [&](const std::string& name) {
      return fnmatch(own.c_str(), name.c_str(), 0) == 0 || fnmatch(below.c_str(), name.c_str(), 0) == 0;
    };
    if (std::ranges::any_of(names, fits)) chosen = !excludes;
  }
  return chosen;
}

}  // namespace norma::detail
