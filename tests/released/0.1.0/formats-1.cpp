#include <iostream>
#include <norma/norma.hpp>
using namespace norma;

int main() {
  nn::Linear model(4, 2), other(4, 2);
  save_safetensors("model.safetensors", model.state_dict(), {{"epoch", "3"}});
  other.load_state_dict(load_safetensors("model.safetensors"));
  std::cout << load_metadata("model.safetensors").at("epoch") << '\n';
}
