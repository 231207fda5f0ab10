#include <norma/norma.hpp>
using namespace norma;

struct Net : nn::Module {
  nn::Conv2d conv{1, 4, 3, {.padding = 1}};
  nn::GroupNorm norm{2, 4};
  nn::Linear head{4, 10};

  void visit(nn::Visitor& visitor) override {
    visitor.module("conv", conv);
    visitor.module("norm", norm);
    visitor.module("head", head);
  }
  Tensor operator()(const Tensor& x) const { return head(mean(silu(norm(conv(x))), {2, 3})); }
};

int main(int argc, char** argv) {
  Net net;
  if (argc > 1) net.load_state_dict(load_safetensors(argv[1]));
  const Tensor x = randn({2, 1, 8, 8});
  save_safetensors("norma.safetensors", net.state_dict());
  save_safetensors("probe.safetensors", {{"x", x}, {"y", net(x)}});
}
