// A chain of layers.
#pragma once

#include <concepts>
#include <memory>
#include <norma/export.hpp>
#include <norma/nn/module.hpp>
#include <type_traits>
#include <utility>

namespace norma::nn {

/// Applies its parts one after the other. A part is a Module, or a function from Tensor to Tensor that captures
/// nothing, since a captured layer would never be trained.
class NORMA_API Sequential : public Module {
 public:
  /// An empty chain, which returns its input.
  Sequential() = default;
  /// Takes ownership of the parts, as in `Sequential(Linear(16, 64), GELU(), Linear(64, 4))`.
  template <class... Parts>
  requires(sizeof...(Parts) > 0 &&
           !(sizeof...(Parts) == 1 && (std::same_as<Parts, Sequential> && ...))) explicit Sequential(Parts... parts) {
    (add(std::move(parts)), ...);
  }
  // Spelled out, because a vector claims to be copyable whatever it holds.
  Sequential(Sequential&&) noexcept = default;
  Sequential& operator=(Sequential&&) noexcept = default;
  ~Sequential() override = default;

  /// Appends a part, and takes ownership of it.
  template <class Part>
  void add(Part part) {
    if constexpr (std::derived_from<Part, Module>) {
      children_.push_back({std::make_unique<Part>(std::move(part)),
                           [](Module& child, const Tensor& x) -> Tensor { return static_cast<Part&>(child)(x); }});
    } else {
      static_assert(std::is_empty_v<Part> || std::is_function_v<std::remove_pointer_t<Part>>,
                    "a part of a Sequential is a Module, or a function that captures nothing");
      add(Function<Part>(part));
    }
  }

  /// Visits the parts as children named "0", "1", ... Functions take a number too.
  void visit(Visitor& visitor) override;
  /// The part at `index`. Throws Error if there is none.
  Module& operator[](std::size_t index);
  /// The number of parts.
  std::size_t size() const { return children_.size(); }
  /// Passes x through all parts in order.
  [[nodiscard]] Tensor operator()(const Tensor& x) const;

 private:
  template <class Callable>
  struct Function : Module {
    explicit Function(Callable callable) : callable(callable) {}
    void visit(Visitor& /*visitor*/) override {}
    Tensor operator()(const Tensor& x) { return callable(x); }
    Callable callable;
  };
  struct Child {
    std::unique_ptr<Module> module;
    Tensor (*call)(Module&, const Tensor&);
  };

  std::vector<Child> children_;
};

}  // namespace norma::nn
