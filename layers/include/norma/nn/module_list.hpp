// A list of layers.
#pragma once

#include <concepts>
#include <cstddef>
#include <memory>
#include <norma/error.hpp>
#include <norma/nn/module.hpp>
#include <string>
#include <utility>
#include <vector>

namespace norma::nn {

/// Owns modules of the class `Layer`, or of classes derived from it, and leaves it to you to call them. A reference to
/// one stays valid while the list grows or moves.
template <class Layer = Module>
class ModuleList : public Module {
  using Layers = std::vector<std::unique_ptr<Layer>>;

  template <class Value>
  struct Iterator {
    Value& operator*() const { return **at; }
    Iterator& operator++() { return ++at, *this; }
    bool operator==(const Iterator&) const = default;
    typename Layers::const_iterator at;
  };

 public:
  /// An empty list.
  ModuleList() = default;
  /// Constructs `count` layers, each as `Layer(arguments...)`. Throws Error if `count` is negative.
  template <class... Arguments>
  explicit ModuleList(std::int64_t count, const Arguments&... arguments) {
    if (count < 0) throw Error("ModuleList: got a count of " + std::to_string(count) + ", but needs 0 or more");
    for (std::int64_t i = 0; i < count; ++i) layers_.push_back(std::make_unique<Layer>(arguments...));
  }

  /// Appends a layer, takes ownership of it, and returns it.
  template <std::derived_from<Layer> Part>
  Part& add(Part part) {
    return static_cast<Part&>(*layers_.emplace_back(std::make_unique<Part>(std::move(part))));
  }

  /// Visits the layers as children named "0", "1", ...
  void visit(Visitor& visitor) override {
    for (std::size_t i = 0; i < size(); ++i) visitor.module(std::to_string(i), *layers_[i]);
  }
  /// The layer at `index`. Throws Error if there is none.
  Layer& operator[](std::size_t index) { return checked(index); }
  const Layer& operator[](std::size_t index) const { return checked(index); }
  /// The number of layers.
  std::size_t size() const { return layers_.size(); }
  /// The start of a loop over the layers, as in `for (const Block& block : blocks)`.
  Iterator<Layer> begin() { return {layers_.begin()}; }
  Iterator<const Layer> begin() const { return {layers_.begin()}; }
  /// The end of that loop.
  Iterator<Layer> end() { return {layers_.end()}; }
  Iterator<const Layer> end() const { return {layers_.end()}; }

 private:
  Layer& checked(std::size_t index) const {
    if (index < size()) return *layers_[index];
    throw Error("ModuleList: got index " + std::to_string(index) + ", but needs one below its size of " +
                std::to_string(size()));
  }

  Layers layers_;
};

}  // namespace norma::nn
