#include "examples/apps/trainer/classifier.hpp"

#include <cmath>
#include <norma/format.hpp>
#include <norma/norma.hpp>

#include "examples/apps/data/dataset.hpp"
#include "examples/apps/data/limits.hpp"
#include "examples/apps/trainer/escape.hpp"
#include "examples/apps/trainer/reports.hpp"
#include "examples/apps/trainer/run.hpp"
#include "examples/apps/trainer/sheet.hpp"

namespace example {
namespace {

using namespace norma;

struct Guesses {
  std::vector<int> classes;
  std::vector<double> probabilities;
};

/// A model, and the way that samples go into it.
struct Network {
  Network(const Classifier& classifier, const Samples& like, int64_t classes, Device device)
      : batch_shape(classifier.needs_images ? like.x.shape() : Shape(like.size(), like.x.numel() / like.size())),
        model(classifier.make_model(batch_shape, classes)) {
    model.to(device);
  }

  Tensor logits(const Samples& data, const Tensor& rows) const {
    return model(data.inputs(rows).reshape(batch_shape.with(0, rows.numel())));
  }

  std::function<Scored(const Tensor&)> scorer(const Samples& data) const {
    return [this, data](const Tensor& rows) { return Scored{logits(data, rows), index_select(data.labels, 0, rows)}; };
  }

  Guesses guess(const Samples& data, int64_t batch) const {
    const Tensor rows = arange(data.size(), {DType::i64, data.x.device()});
    std::vector<Tensor> classes, probabilities;
    for (int64_t first = 0; first < data.size(); first += batch) {
      const Tensor scores = logits(data, rows.slice(0, first, first + batch)).to(DType::f32);
      classes.push_back(argmax(scores, -1));
      probabilities.push_back(max(softmax(scores), -1));
    }
    return {cat(classes, 0).to_vector<int>(), cat(probabilities, 0).to_vector<double>()};
  }

  Shape batch_shape;
  nn::Sequential model;
};

void write_final_reports(const Program& program, const Samples& test, const std::vector<int>& predicted,
                         const std::vector<std::string>& class_names) {
  const Confusion confusion(test.labels.to_vector<int>(), predicted, class_names);
  write_file(program.in_out(kConfusionChart), confusion.svg());
  write_file(program.in_out(kConfusionTable), confusion.csv());
  std::vector files = {kCheckpointFile, kMetricsFile, kCurvesFile, kConfusionChart, kConfusionTable};
  if (test.are_images()) {
    write_file(program.in_out(kSheetFile), sheet_png(test, predicted, class_names));
    files.push_back(kSheetFile);
  }
  for (const char* file : files) program.say_wrote(file);
}

void train(Program& program, const Classifier& classifier, DataOptions& source) {
  const Options& options = program.options;
  if (classifier.needs_images && std::filesystem::is_regular_file(options.data)) {
    throw Error(
        fmt::format("{:?} is a file, but --data needs a folder of images; norma-mlp learns from tables", options.data));
  }
  Run run(program);
  source.path = options.data;
  source.seed = options.seed;
  source.recipe = run.stored_recipe();
  Dataset data = read_dataset(source);
  for (const std::string& note : data.notes) program.say(note);
  const std::string digest = digest_of({data.train.x, data.train.labels, data.test.x, data.test.labels});
  const Device device = program.device();
  for (Samples* part : {&data.train, &data.test}) *part = {part->x.to(device), part->labels.to(device)};

  manual_seed(options.seed);
  Network network(classifier, data.train, std::ssize(data.class_names), device);
  const Precision precision(options);
  const Checkpoint& result = run.train({.model = network.model,
                                        .data = {digest, data.recipe, data.class_names},
                                        .epoch_size = data.train.size(),
                                        .shuffle = [&] { return randperm(data.train.size(), device); },
                                        .score_training = network.scorer(data.train),
                                        .held_out = "test",
                                        .held_out_samples = arange(data.test.size(), {DType::i64, device}),
                                        .score_held_out = network.scorer(data.test)});
  if (program.rank() != 0) return;
  write_final_reports(program, data.test, network.guess(data.test, options.batch).classes, data.class_names);
  program.say(fmt::format("test accuracy: {:.4f}", result.history.back().test_accuracy));
}

void predict(Program& program, const Classifier& classifier, const Hints& hints) {
  const Checkpoint checkpoint = program.open_trained();
  const std::vector<std::string>& class_names = checkpoint.data.class_names;
  const Inputs inputs = read_inputs(program.options.predict, checkpoint.data.recipe, hints);
  for (const std::string& note : inputs.notes) fmt::print(stderr, "{}\n", note);

  std::optional<Network> network;
  blaming_checkpoint(program.in_out(kCheckpointFile),
                     [&] { network.emplace(classifier, inputs.samples, std::ssize(class_names), program.device()); });
  program.load_weights(network->model, checkpoint);
  network->model.train(false);
  const Precision precision(program.options);
  const Guesses guesses = network->guess({inputs.samples.x.to(program.device())}, program.options.batch);

  std::string csv = inputs.source + ",class,probability\n";
  for (std::size_t i = 0; i < inputs.names.size(); ++i) {
    if (std::isnan(guesses.probabilities[i])) {
      throw Error(fmt::format("the model gives NaN for {} {:?} of {:?}; are its values far from the training data?",
                              inputs.source, inputs.names[i], program.options.predict));
    }
    csv += fmt::format("{},{},{:.4f}\n", csv_cell(inputs.names[i]), csv_cell(class_names.at(guesses.classes[i])),
                       guesses.probabilities[i]);
  }
  print_now(csv);
}

/// They describe one file, and the next may differ. So they are options, which a checkpoint does not store.
void add_table_hints(Flags& flags, Hints& hints) {
  flags.option("encoding", any_text(hints.encoding, "NAME"), "Of a CSV file with no byte order mark; see iconv -l");
  flags.option("header", choice(hints.header, {"yes", "no"}), "With no, the columns are named 1, 2 and so on");
  flags.option("decimal", choice(hints.decimal, {"point", "comma"}), "The decimal mark, for numbers like 1.234");
  flags.option("missing", words(hints.missing, "CELL,..."), "More cells that stand for no number");
  flags.option("text", words(hints.text, "COLUMN,..."), "Columns that hold categories, though they have numbers");
  flags.option("units", choice(hints.units, {"ignore", "fraction"}), "Whether 22% is 22, as $22 then is, or 0.22");
  flags.option("case", choice(hints.letter_case, {"keep", "ignore"}), "Whether Aa and AA are two values or one");
  flags.option("na-labels", choice(hints.na_labels, {"class", "skip"}), "What to do with labels such as NA and ?");
}

}  // namespace

int run_classifier(Program& program, const Classifier& classifier, int argc, char** argv) {
  DataOptions source;
  // Hidden where tables are refused, and taken all the same, so that the refusal can say why.
  if (classifier.needs_images) {
    program.flags.option("label", any_text(source.label, "COLUMN"), "");
  } else {
    program.flags.setting("label", any_text(source.label, "COLUMN"), "The column of a CSV file that holds the classes");
    add_table_hints(program.flags, source.hints);
  }
  program.flags.option("image-bits", whole(source.hints.image_bits, 8, 16),
                       "The bits that 16-bit images use; by default, as many as the brightest needs");
  program.flags.setting("image-size", whole(source.image_size, 1, kMaxImageSize),
                        "The images of a folder are resized to this width and height");
  return program.run(argc, argv, [&] {
    if (!program.flags.given("predict")) return train(program, classifier, source);
    if (program.rank() == 0) predict(program, classifier, source.hints);
  });
}

}  // namespace example
