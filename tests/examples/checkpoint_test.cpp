// Checkpoints that users have stored go on working, and bad ones get a message.
#include "tests/examples/workspace.hpp"

using namespace trainers;

namespace {

/// Each is a run that stopped on its way. They stand for users' files: never write them anew.
void unpack(const Workspace& here, const std::string& trainer) {
  const fs::path stored = fs::path(NORMA_SOURCE_DIR) / "tests/examples/version1";
  copy(stored, here / "stored", fs::copy_options::recursive | fs::copy_options::skip_existing);
  write(here.checkpoint(), contents(stored / (trainer + ".safetensors")));
}

}  // namespace

CPU_TEST("trainers: a checkpoint of version 1 predicts and resumes") {
  const Workspace here;
  const auto check = [&](const std::string& trainer, const std::string& data, const std::string& input,
                         const std::string& prediction, const std::string& result) {
    unpack(here, trainer);
    const std::string program = fmt::format("norma-{} --device cpu ", trainer);
    CHECK_SAYS(here.run(program + "--predict stored/" + input), prediction);
    const Outcome resumed = here.run(program + "--resume --data stored/" + data);
    CHECK_SAYS(resumed, "resuming after step");
    CHECK_SAYS(resumed, result);
  };
  check("mlp", "table.csv", "table.csv", "\n2,berry,0.80", "test accuracy: 1.0000");
  check("cnn", "images", "images/rows/0.png", "0.png,rows,0.96", "test accuracy: 1.0000");
  check("gpt", "text.txt", "text.txt --temperature 0 --sample 8", "abcdefg\n", "validation loss: 0.0");
}

// A new run reads these files otherwise, or asks how to.
CPU_TEST("trainers: a checkpoint with a recipe of version 1 reads its data as it did") {
  const Workspace here;
  for (const std::string data : {"awkward.csv", "scans"}) {
    const std::string name = fs::path(data).stem(), program = "norma-mlp --device cpu ";
    unpack(here, name);
    const std::string predictions = contents(here / "stored" / (name + "-predictions.csv"));
    CHECK_SAYS(here.run(program + "--predict stored/" + (data == "scans" ? data : "awkward-new.csv")), predictions);
    CHECK_SAYS(here.run(fmt::format("{}--resume --epochs 21 --data stored/{}", program, data)), "resuming after step");
  }
}

CPU_TEST("trainers: a checkpoint that is later, foreign or damaged gets a message") {
  const Workspace here;
  const auto check = [&](const std::function<void(StateDict&, Metadata&)>& damage, const std::string& message) {
    unpack(here, "mlp");
    StateDict tensors = load_safetensors(here.checkpoint());
    Metadata metadata = load_metadata(here.checkpoint());
    damage(tensors, metadata);
    save_safetensors(here.checkpoint(), tensors, metadata);
    CHECK_REFUSES(here.run("norma-mlp --device cpu --resume --data stored/table.csv"), message);
  };
  const auto edit = [&](const char* key, const std::string& from, const std::string& to, const std::string& message) {
    check([&](StateDict&, Metadata& all) { all.at(key).replace(all.at(key).find(from), from.size(), to); }, message);
  };
  edit("checkpoint_version", "1", "2", "of version 2, but this norma-mlp reads up to version 1");
  edit("checkpoint_version", "1", "one", "is damaged");
  edit("settings", "{", "[", "is damaged: \"settings\" needs to be a JSON object");
  edit("settings", "\"layer\"", "\"batch\"", "is damaged: --norm: got \"batch\"");
  edit("settings", "\"layer\"", "\"rms\"", "is damaged: load_state_dict");
  edit("settings", "\"norm\"", "\"form\"", "is damaged: --norm is missing");
  edit("classes", "[", "[1,", "is damaged: \"classes\"");
  check([](StateDict&, Metadata& metadata) { metadata.clear(); }, "no trainer of Norma wrote it");
  check([](StateDict& tensors, Metadata&) { tensors.at("step").fill(-1); }, "is damaged: \"step\" is -1");
  check([](StateDict& tensors, Metadata&) { tensors.at("metrics") = ones(7); }, "is damaged: \"metrics\"");
  check([](StateDict& tensors, Metadata&) { tensors.erase("random.now"); }, "\"random.now\" is missing");
  resize_file(here.checkpoint(), file_size(here.checkpoint()) - 1);
  CHECK_REFUSES(here.run("norma-mlp --predict stored/table.csv"), "checkpoint.safetensors");
}
