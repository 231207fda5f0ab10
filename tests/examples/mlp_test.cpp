// norma-mlp as a user runs it.
#include <stb_image.h>

#include "tests/examples/workspace.hpp"

using namespace trainers;

DEVICE_TEST("norma-mlp: every norm learns, and the sheet marks the wrong images") {
  const Workspace here;
  const auto red_pixels = [&] {
    int width = 0, height = 0, channels = 0;
    stbi_uc* pixels = stbi_load((here / "out/predictions.png").c_str(), &width, &height, &channels, 3);
    REQUIRE(pixels != nullptr);
    int count = 0;
    for (int i = 0; i < 3 * width * height; i += 3) count += pixels[i] > pixels[i + 1] ? 1 : 0;
    stbi_image_free(pixels);
    return count;
  };
  const std::string common = fmt::format("{} --overwrite --device {} --hidden 32,24 ", kMlp, device);
  for (const char* norm : {"layer", "rms", "l2", "weight", "group", "none"}) {
    const Outcome result = here.run(common + "--epochs 5 --norm " + norm);
    const std::string& output = result.output;
    CHECK_MESSAGE(result.status == 0, result.errors);
    CHECK_MESSAGE(output.starts_with(fmt::format("device: {} (", device)), output);
    CHECK_MESSAGE(output.ends_with("test accuracy: 1.0000\n"), output);
    CHECK(output.find('\r') == std::string::npos);
  }
  CHECK(red_pixels() == 0);
  CHECK_SAYS(here.run(common + "--epochs 1 --lr 1e-9"), "wrote \"out/predictions.png\"");
  CHECK(red_pixels() > 1000);
}

DEVICE_TEST("norma-mlp: every precision learns, also from a batch that is larger than the data") {
  const Workspace here;
  for (const char* flags :
       {"tf32 --batch 32 --epochs 5", "bf16 --batch 32 --epochs 5", "bf16 --batch 999 --epochs 60"}) {
    CHECK_SAYS(here.run(fmt::format("{} --overwrite --device {} --hidden 32 --precision {}", kMlp, device, flags)),
               "test accuracy: 1.0000");
  }
}

CPU_TEST("norma-mlp: small data gets a smaller batch, unless one is given or stored") {
  const Workspace here;
  const std::string command = "norma-mlp --device cpu --data images --hidden 16 ";
  CHECK_SAYS(here.run(command + "--epochs 1"), "there are only 300 samples, so --batch is 18");
  CHECK_SAYS(here.run(command + "--epochs 2 --resume"), "resuming after step 17 of 34");
  CHECK_SAYS(here.run(command + "--epochs 1 --batch 100 --out given"), "epoch 1/1");
  CHECK_SAYS(here.run(command + "--epochs 2 --resume --out given"), "resuming after step 3 of 6");
}

CPU_TEST("norma-mlp: a bad data file gets a message with its name and the cause") {
  const Workspace here;
  const auto check = [&](const std::string& name, const std::function<void(std::string&)>& damage, const char* cause) {
    const std::string original = contents(here / "images" / name);
    std::string bytes = original;
    damage(bytes);
    write(here / "images" / name, bytes);
    const Outcome result = here.run(kMlp);
    CHECK_MESSAGE((result.refuses(name) && result.refuses(cause)), result.errors);
    write(here / "images" / name, original);
  };
  const std::string zipped = "train-images-idx3-ubyte.gz";
  const std::string plain = "t10k-images-idx3-ubyte";
  check(
      zipped, [](std::string& b) { b.resize(b.size() / 2); }, "is cut off");
  check(
      zipped, [](std::string& b) { b.resize(b.size() - 4); }, "is cut off");
  check(
      zipped, [](std::string& b) { b[b.size() - 6] ^= 1; }, "is damaged");
  check(
      plain, [](std::string& b) { b.pop_back(); }, "it has 5999 bytes of values, but needs 6000");
  check(
      plain, [](std::string& b) { b.clear(); }, "is cut off");
  check(
      plain, [](std::string& b) { b += "x"; }, "more data");
  check(
      plain, [](std::string& b) { b = "<html>"; }, "not an IDX file");
  check(
      plain, [](std::string& b) { b[2] = 13; }, "needs unsigned bytes");
  check(
      plain, [](std::string& b) { b.replace(4, 12, 12, '\xff'); }, "claims shape");
  check(
      plain,
      [](std::string& b) {
        b = idx(zeros({300, 5, 4}));
      },
      "size of the training images");
  check(
      "t10k-labels-idx1-ubyte", [](std::string& b) { b = idx(zeros(7)); }, "has 7 labels");
  fs::remove(here / "images" / plain);
  CHECK_REFUSES(here.run(kMlp), plain + "\" is missing");
}

CPU_TEST("norma-mlp: a bad flag is refused") {
  const Workspace here;
  for (const std::string flags : {"--norm batch", "--precision f8", "--hidden 8,0", "--hidden ''", "--epochs -1",
                                  "--batch 1.5", "--lr nan", "--seed -1", "--colour red"}) {
    CHECK_REFUSES(here.run("norma-mlp " + flags), flags.substr(0, flags.find(' ')));
  }
  CHECK_REFUSES(here.run("norma-mlp --device tpu"), "needs cpu, cuda");
  CHECK_REFUSES(here.run("norma-mlp --predict images --resume"), "needs one of them");
  CHECK_REFUSES(here.run("norma-mlp --predict images"), "is missing; train a model");
  CHECK_REFUSES(here.run(kMlp + " --out text.txt"), "\"text.txt\" cannot be written");
  CHECK_SAYS(here.run("norma-mlp --help"), "--hidden N,N,...=512,512");
}

CPU_TEST("norma-mlp: learns from a table, and predicts new rows as CSV that holds no formula") {
  const Workspace here;
  std::string table = "size,kind\n";
  for (int row = 0; row < 60; ++row)
    table += fmt::format("{},{}\n", row % 2 * 100 + row, row % 2 == 1 ? "=big()" : "\"a, b\"");
  write(here / "table.csv", table);
  CHECK_SAYS(here.run(kMlp + " --data table.csv --label kind --epochs 20"), "test accuracy: 1.0000");
  CHECK_FALSE(exists(here / "out/predictions.png"));
  CHECK(contents(here / "out/confusion.csv").find("\n'=big(),'=big(),") != std::string::npos);

  write(here / "new.csv", "size\n150\n3\n");
  const Outcome predicted = here.run("norma-mlp --predict new.csv");
  CHECK_SAYS(predicted, "line,class,probability\n2,'=big(),");
  CHECK_SAYS(predicted, "\n3,\"a, b\",");
  CHECK_REFUSES(here.run("norma-mlp --predict new.csv --hidden 9"), "--hidden is \"9\", but was \"16\"");
  CHECK_REFUSES(here.run("sh -c 'norma-mlp --predict new.csv > /dev/full'"), "No space left");
  CHECK_REFUSES(here.run("norma-cnn --data table.csv --label kind"), "norma-mlp learns from tables");
}

CPU_TEST("norma-mlp: flags say how to read a file, in training, on resuming and for prediction") {
  const Workspace here;
  std::string table;
  for (int row = 0; row < 60; ++row) {
    table += fmt::format("{};{}.{};{}\n", row % 2 == 1 ? "NA" : "\xc9U", 1 + row % 2 * 5, 100 + row,
                         row % 9 == 0 ? "a,b" : "7");
  }
  write(here / "table.csv", table);
  const std::string flags = " --encoding latin1 --decimal comma --missing 'x,\"a,b\"' --na-labels class";
  CHECK_SAYS(here.run(kMlp + " --data table.csv --header no --label 1 --epochs 20" + flags), "test accuracy: 1.0000");
  CHECK_SAYS(here.run("norma-mlp --device cpu --data table.csv --resume --epochs 21" + flags), "resuming after step");
  write(here / "new.csv", "6.120;7\n1.120;7\n");
  CHECK_REFUSES(here.run("norma-mlp --predict new.csv"), "Give --decimal");
  const Outcome predicted = here.run("norma-mlp --predict new.csv --decimal comma");
  CHECK_SAYS(predicted, "\n1,NA,");
  CHECK_SAYS(predicted, "\n2,ÉU,");
}

#ifndef __SANITIZE_ADDRESS__  // which reserves terabytes of addresses
CPU_TEST("norma-mlp: a lack of memory is called that") {
  const Workspace here;
  const auto run_in_1_gb = [&](const std::string& flags) {
    return here.run("env OMP_NUM_THREADS=1 prlimit --as=1000000000 " + kMlp + flags);
  };
  write(here / "table.csv", "x,label\n");
  resize_file(here / "table.csv", 1'500'000'000);
  CHECK_REFUSES(run_in_1_gb(" --data table.csv --label label"), "out of memory. Free some memory");

  for (const char* name : {"a/1.ppm", "a/2.ppm", "b/1.ppm"}) write(here / "photos" / name, "P6 1 1 255\nrgb");
  write(here / "photos/b/2.ppm", "P6 16000 16000 255\n");
  resize_file(here / "photos/b/2.ppm", 800'000'000);
  CHECK_REFUSES(run_in_1_gb(" --data photos"), "2.ppm\" cannot be read: out of memory");
}
#endif
