// What load_state_dict makes of tied weights, and of a state that does not fit.
#include "tests/support/test.hpp"

namespace {

struct TiedPair : nn::Module {
  explicit TiedPair(Device device) { to(device); }
  void visit(nn::Visitor& visitor) override {
    visitor.parameter("embed", embed);
    visitor.parameter("head", head);
  }
  Tensor embed = zeros(2).set_requires_grad();
  Tensor head = embed;
};

}  // namespace

DEVICE_TEST("loading: a tied weight needs one of its names") {
  for (const char* name : {"embed", "head"}) {
    TiedPair model(device);
    model.load_state_dict({{name, tensor({1, 2})}});
    CHECK(values(model.embed) == Values{1, 2});
    CHECK(model.head.data_ptr() == model.embed.data_ptr());
    CHECK_ERROR(model.load_state_dict({{name, ones(3)}}), "has shape [3], but needs [2]");
    CHECK_ERROR(model.load_state_dict({}), R"("embed" is missing; "head" is missing)");
  }
}

DEVICE_TEST("loading: a tie that the state contradicts is an error") {
  TiedPair model(device);
  const StateDict untied = {{"embed", tensor({1, 2})}, {"head", tensor({1, 3}, {.device = device})}};
  CHECK_ERROR(model.load_state_dict(untied), R"("embed" and "head" are one tied tensor)");
  CHECK_ERROR(model.load_state_dict({{"embed", tensor({1, kNan})}, {"head", ones(2)}}), "tied");
  CHECK_ERROR(model.load_state_dict({{"embed", ones(2)}, {"head", tensor({1, kNan})}}), "tied");
  CHECK(values(model.embed) == Values{0, 0});

  // Equal values agree, in any dtype and on any device.
  model.load_state_dict({{"embed", tensor({5, kNan})}, {"head", tensor({5, kNan}, {DType::bf16, device})}});
  model.load_state_dict(model.state_dict());
  CHECK(identical(model.embed, tensor({5, kNan})));
}

DEVICE_TEST("loading: a load that is not strict throws if it matches nothing") {
  TiedPair model(device);
  const StateDict prefixed = {{"module.embed", ones(2)}};
  CHECK_ERROR(model.load_state_dict(prefixed, {.strict = false}), R"("module.embed" and the module with "embed")");
  CHECK_ERROR(model.load_state_dict({}, {.strict = false}), "no key matches");
  CHECK(values(model.embed) == Values{0, 0});

  model.load_state_dict({{"head", ones(2)}, {"other", ones(1)}}, {.strict = false});
  CHECK(values(model.embed) == Values{1, 1});
  CHECK_NOTHROW(nn::ReLU().load_state_dict({}, {.strict = false}));
}
