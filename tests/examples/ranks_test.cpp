// The trainers under a real mpirun, on this machine alone.
#include "examples/apps/trainer/ranks.hpp"

#include <csignal>

#include "tests/examples/workspace.hpp"

using namespace trainers;

namespace {

/// Open MPI leaks, so a build with AddressSanitizer passes over these tests.
bool can_launch() {
#ifdef __SANITIZE_ADDRESS__
  return false;
#else
  return example::kHasMpi && std::system("mpirun --version 2>&1 | grep -q 'Open MPI'") == 0;
#endif
}

/// As root too, with more ranks than cores, and through loopback and shared memory.
std::string on(int ranks, const std::string& command) {
  return fmt::format(
      "env OMP_NUM_THREADS=1 mpirun --allow-run-as-root --oversubscribe --timeout 120 --mca pml ob1 "
      "--mca btl self,vader --mca btl_vader_single_copy_mechanism none --mca oob_tcp_if_include lo "
      "--mca mpi_yield_when_idle 1 --mca odls_base_sigkill_timeout 0 -n {} {}",
      ranks, command);
}

Tensor metrics_of(const fs::path& checkpoint) { return load_safetensors(checkpoint).at("metrics"); }

}  // namespace

#define MPI_TEST(name) TEST_CASE(name* doctest::test_suite("cpu") * doctest::skip(!can_launch()))

MPI_TEST("trainers on ranks: three take the steps of one, with uneven shares and empty ones") {
  const Workspace here;
  // 300 images make two batches of 149 and one of 2. 107 windows make two of 53 and one of 1.
  for (const std::string& trainer : {kMlp + " --batch 149", kGpt + " --batch 53"}) {
    REQUIRE(here.run(trainer + " --out one --overwrite").status == 0);
    const Outcome three = here.run(on(3, trainer + " --overwrite"));
    CHECK_SAYS(three, "the first of 3 ranks");
    CHECK(three.output.find("epoch 1/") == three.output.rfind("epoch 1/"));
    CHECK(weights_apart(here.checkpoint(), here.checkpoint("one")) < 1e-4);
    CHECK(distance(metrics_of(here.checkpoint()), metrics_of(here.checkpoint("one"))) < 1e-5);
  }
}

MPI_TEST("trainers on ranks: after an error on one, a run resumes bit for bit, or on another number") {
  const Workspace here;
  const std::string trainer = kCnn + " --batch 149 --save-every 2";
  REQUIRE(here.run(on(3, trainer + " --out whole")).status == 0);
  const Outcome failed = here.run_to_first_checkpoint(on(3, trainer));
  CHECK_REFUSES(failed, "metrics.csv");
  copy(here / "out", here / "fewer");
  CHECK_SAYS(here.run(on(3, trainer + " --resume")), "resuming after step 2 of 9");
  CHECK((contents(here.checkpoint()) == contents(here.checkpoint("whole"))));
  CHECK_SAYS(here.run(on(2, trainer + " --resume --out fewer")), "epoch 3/3");
}

MPI_TEST("trainers on ranks: dropout differs between them") {
  // On equal images, two ranks with the same masks would take the steps of one rank on half the data.
  const Workspace here;
  const Tensor image = rand({1, 4, 5}) * 255;
  for (const int count : {8, 16}) {
    const fs::path folder = here / std::to_string(count);
    for (const std::string part : {"train", "t10k"}) {
      write(folder / (part + "-images-idx3-ubyte"), idx(image.expand({count, 4, 5})));
      write(folder / (part + "-labels-idx1-ubyte"), idx(ones(count)));
    }
  }
  const auto apart = [&](const std::string& dropout) {
    const std::string trainer = kCnn + " --overwrite --epochs 2 --dropout " + dropout;
    REQUIRE(here.run("env OMP_NUM_THREADS=1 " + trainer + " --data 8 --out one").status == 0);
    REQUIRE(here.run(on(2, trainer + " --data 16")).status == 0);
    return weights_apart(here.checkpoint(), here.checkpoint("one"));
  };
  CHECK(apart("0") < 1e-6);
  CHECK(apart("0.5") > 1e-3);
}

MPI_TEST("trainers on ranks: one that dies, or has other flags, ends the job") {
  const Workspace here;
  write(here / "rank.sh", "echo $$ > rank$OMPI_COMM_WORLD_RANK; exec \"$@\"");
  Process job(here.inside(on(3, "sh rank.sh " + kMlp + " --epochs 1000000 < /dev/null > log 2>&1")));
  REQUIRE(appears(here.checkpoint()));
  kill(std::stoi(contents(here / "rank1")), SIGKILL);
  CHECK(job.wait() == 128 + SIGKILL);
  CHECK_SAYS(here.run("norma-mlp --predict images/t10k-images-idx3-ubyte"), "index,class,probability\n");

  const std::string fresh = kMlp + " --overwrite";
  CHECK_REFUSES(here.run(on(1, fresh + " : -n 1 " + fresh + " --seed 1")), "rank 1: this rank has other flags");
}
