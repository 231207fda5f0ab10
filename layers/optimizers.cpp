// The optimizers in core/ know only lists of tensors. Their constructors that take a Module are here.
#include <norma/nn/module.hpp>
#include <norma/optim.hpp>

namespace norma {

optim::SGD::SGD(nn::Module& model, const SGDConfig& config)
    : SGD(std::vector{ParamGroup{model.named_parameters()}}, config) {}
optim::AdamW::AdamW(nn::Module& model, const AdamWConfig& config)
    : AdamW(std::vector{ParamGroup{model.named_parameters()}}, config) {}
optim::WeightAverage::WeightAverage(nn::Module& model, double decay) : WeightAverage(model.state_dict(), decay) {}

}  // namespace norma
