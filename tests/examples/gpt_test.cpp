// norma-gpt as a user runs it.
#include "tests/examples/workspace.hpp"

using namespace trainers;

DEVICE_TEST("norma-gpt: learns a text, and continues a prompt or a file") {
  const Workspace here;
  const std::string greedy = fmt::format(" --device {} --temperature 0 --sample 17", device);
  const Outcome trained = here.run(kGpt + greedy + " --epochs 12 --save-every 0 --prompt 'one two'");
  CHECK_SAYS(trained, "864 bytes for training, 96 for validation\n");
  CHECK_SAYS(trained, "\none two three four five\n");
  CHECK_SAYS(trained, "\nvalidation loss: 0.");
  CHECK(here.run("norma-gpt --prompt 'two three'" + greedy).output == "two three four five\none tw\n");
  write(here / "start.txt", "a start that is longer than the context\none two");
  CHECK(here.run("norma-gpt --predict start.txt" + greedy).output == " three four five\n");
}

CPU_TEST("norma-gpt: a sample follows the seed, and has no raw control byte") {
  const Workspace here;
  REQUIRE(here.run(kGpt + " --epochs 1 --lr 1e-9").status == 0);
  const std::string sample = "norma-gpt --device cpu --sample 200 --prompt '\033[2J'";
  const std::string text = here.run(sample).output;
  CHECK(text.starts_with("\\x1b[2J"));
  CHECK(text.size() > 300);
  CHECK(std::ranges::none_of(text, [](unsigned char c) { return (c < ' ' && c != '\n' && c != '\t') || c > 0xF4; }));
  CHECK(here.run(sample).output == text);
  CHECK(here.run(sample + " --seed 1").output != text);
}

CPU_TEST("norma-gpt: the validation part is never trained on") {
  const Workspace here;
  std::string text = contents(here / "text.txt");
  write(here / "other.txt", text.replace(864, 96, 96, '#'));
  REQUIRE(here.run(kGpt + " --epochs 8 --save-every 0").status == 0);
  REQUIRE(here.run(kGpt + " --epochs 8 --save-every 0 --data other.txt --out other").status == 0);
  CHECK(weights_apart(here.checkpoint(), here.checkpoint("other")) == 0);
  CHECK(contents(here / "out/metrics.csv") != contents(here / "other/metrics.csv"));
}

CPU_TEST("norma-gpt: bytes that are not UTF-8 text get a warning") {
  const Workspace here;
  const std::string text = contents(here / "text.txt");
  const auto warning = [&](const std::string& flags, const std::string& bytes) {
    write(here / "text.txt", bytes);
    const Outcome outcome = here.run(kGpt + " --epochs 1 --save-every 0 " + flags);
    CHECK(outcome.status == 0);
    return outcome.errors;
  };
  CHECK(warning("", "\x1f\x8b" + text).starts_with("warning: \"text.txt\" is gzipped"));
  const std::string predict = "--predict text.txt";
  CHECK(warning(predict, "\xff\xfe" + text).starts_with("warning: \"text.txt\" is UTF-16"));
  for (const char byte : {'\0', '\xe9'}) {
    CHECK(warning(predict, byte + text).starts_with("warning: \"text.txt\" is not UTF-8 text"));
  }
  std::string cats;
  for (int i = 0; i < 30000; ++i) cats += "猫";
  CHECK(warning(predict, cats).empty());
}

CPU_TEST("norma-gpt: a file or a model of the wrong size, or no file, is refused") {
  const Workspace here;
  write(here / "text.txt", std::string(24, 'a'));
  CHECK_REFUSES(here.run(kGpt), "has 24 bytes, but --context 8 needs at least 25");
  resize_file(here / "text.txt", (std::uintmax_t{4} << 30) + 1);
  CHECK_REFUSES(here.run(kGpt), "at most 4 GiB");
  CHECK_REFUSES(here.run(kGpt + " --data images"), "needs to be a plain file");
  CHECK_REFUSES(here.run(kGpt + " --data nothing"), "No such file");
  CHECK_REFUSES(here.run("norma-gpt"), "train a model on --data first");
  resize_file(here / "text.txt", 1 << 21);
  CHECK_REFUSES(here.run(kGpt + " --context 65536 --width 1024 --layers 256"), "lower --context or --batch");
  resize_file(here / "text.txt", 3 * 8192 + 1);
  CHECK_SAYS(here.run(kGpt + " --context 8192 --epochs 1 --sample 0 --out long"), "validation loss: ");
  resize_file(here / "text.txt", 25);
  CHECK_REFUSES(here.run(kGpt + " --heads 3"), "heads");
  CHECK_SAYS(here.run(kGpt), "validation loss: ");
}
