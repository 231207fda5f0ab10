#include "layers/loading.hpp"

#include <norma/ops.hpp>

#include "core/tensor/tensor_impl.hpp"

namespace norma::detail {
namespace {

/// A tensor of the module, and the entry of the state that it takes its values from.
struct Assignment {
  Tensor target;
  std::string key;
  Tensor source;
};

/// Whether two sources would give their target different values. NaN equals NaN here.
bool contradict(const Assignment& first, const Assignment& second) {
  if (&first.source.impl() == &second.source.impl()) return false;
  const Tensor a = first.source.detach().to(first.target.options());
  const Tensor b = second.source.detach().to(first.target.options());
  return sum(where(eq(a, a), ne(a, b), eq(b, b))).item<std::int64_t>() != 0;
}

void refuse_broken_ties(std::string_view op, const std::vector<Assignment>& assignments) {
  std::map<const TensorImpl*, const Assignment*> latest;
  for (const Assignment& assignment : assignments) {
    const Assignment* earlier = std::exchange(latest[&assignment.target.impl()], &assignment);
    if (earlier == nullptr || !contradict(*earlier, assignment)) continue;
    fail(
        "{}: {:?} and {:?} are one tied tensor, but the state has different values for them; untie them in the model, "
        "or erase one of the keys",
        op, earlier->key, assignment.key);
  }
}

std::string first_key(const StateDict& state) {
  return state.empty() ? "nothing" : fmt::format("{:?}", state.begin()->first);
}

/// The entries that are not skipped, under the module's names.
StateDict stripped_entries(std::string_view op, const StateDict& state, const nn::LoadOptions& options) {
  StateDict entries;
  bool has_prefix = options.prefix.empty();
  for (const auto& [key, tensor] : state) {
    std::string name = key;
    if (!options.prefix.empty() && key.starts_with(options.prefix)) {
      has_prefix = true;
      name.erase(0, options.prefix.size() + (key[options.prefix.size()] == '.' ? 1 : 0));
    }
    if (is_chosen(options.skip, {key, name}) || entries.emplace(name, tensor).second) continue;
    fail("{}: the state has {:?} with and without the prefix {:?}, but needs it once", op, name, options.prefix);
  }
  if (!has_prefix) {
    fail("{}: got the prefix {:?}, but no key has it; the state starts with {}", op, options.prefix, first_key(state));
  }
  return entries;
}

void assign_all(std::vector<Assignment>& assignments, bool shares) {
  // One of this module's own tensors may be overwritten before it is read.
  std::set<const Storage*> overwritten;
  for (const Assignment& match : assignments) overwritten.insert(match.target.impl().storage.get());
  for (auto& [target, key, source] : assignments) {
    if (overwritten.contains(source.impl().storage.get())) source = copy_of(source, source.options());
  }
  std::set<const Storage*> shared;  // each by one tensor only, or loading would tie weights
  for (auto& [target, key, source] : assignments) {
    const bool fits = source.dtype() == target.dtype() && source.device() == target.device() && source.is_contiguous();
    if (shares && fits && shared.insert(source.impl().storage.get()).second) {
      rebind(target, source);
    } else {
      target.copy_from(source);
    }
  }
}

}  // namespace

nn::LoadResult load_module(std::string_view op, nn::Module& module, const StateDict& state,
                           const nn::LoadOptions& options, const std::function<void()>& after_checks) {
  FlatModule flat(module);
  std::erase_if(flat.entries, [&](const FlatModule::Entry& entry) {
    return entry.role == FlatModule::Role::unsaved_buffer || is_chosen(options.skip, {entry.name});
  });
  StateDict unused = stripped_entries(op, state, options);
  std::vector<Assignment> assignments;
  nn::LoadResult result;
  std::set<const TensorImpl*> given;
  std::vector<std::string> problems;
  for (const auto& [name, target, role, repeats] : flat.entries) {
    auto found = unused.extract(name);
    if (found.empty() && flat.other_names.contains(name)) found = unused.extract(flat.other_names[name]);
    if (found.empty() || !found.mapped().defined()) continue;
    const Assignment& match = assignments.emplace_back(Assignment{target, found.key(), found.mapped()});
    given.insert(&target.impl());
    if (match.source.shape() == target.shape()) continue;
    problems.push_back(fmt::format("{:?} has shape {}, but needs {}", match.key, match.source.shape(), target.shape()));
  }
  for (const auto& [name, target, role, repeats] : flat.entries) {
    if (given.contains(&target.impl()) || flat.optional_names.contains(name)) continue;
    result.missing.push_back(name);
    if (options.strict) problems.push_back(fmt::format("{:?} is missing", name));
  }
  for (const auto& [key, tensor] : unused) {
    result.unexpected.push_back(key);
    if (options.strict) problems.push_back(fmt::format("{:?} is unexpected", key));
  }
  if (!problems.empty()) fail("{}: {}", op, fmt::join(problems, "; "));
  if (given.empty() && !(state.empty() && flat.entries.empty())) {
    fail(
        "{}: no key matches; the state starts with {} and the module with {}, so give a prefix to strip, or load them "
        "into the child that they belong to",
        op, first_key(state), first_key(module.state_dict()));
  }
  refuse_broken_ties(op, assignments);
  if (after_checks) after_checks();
  assign_all(assignments, options.share);
  return result;
}

}  // namespace norma::detail
