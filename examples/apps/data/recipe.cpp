#include "examples/apps/data/recipe.hpp"

#include <nlohmann/json.hpp>

#include "examples/apps/data/limits.hpp"
#include "examples/apps/data/text.hpp"

namespace example {
namespace {

using nlohmann::json;

[[noreturn]] void damaged(std::string_view cause) {
  throw norma::Error(fmt::format("the checkpoint's recipe for data is damaged: {}", printable(cause.substr(0, 200))));
}

std::int64_t whole_number(const json& object, const char* name, std::int64_t least, std::int64_t most) {
  const json& value = object.at(name);
  if (value.is_number_unsigned() && value >= least && value <= most) return value;
  damaged(fmt::format("\"{}\" needs to be a whole number from {} to {}", name, least, most));
}

ImageRecipe parse_images(const json& images) {
  const std::int64_t height = whole_number(images, "height", 1, kMaxSampleBytes);
  const ImageRecipe recipe{whole_number(images, "channels", 1, 3), height,
                           whole_number(images, "width", 1, kMaxSampleBytes / height),
                           images.contains("bits") ? whole_number(images, "bits", 8, 16) : 16};
  if (recipe.channels == 2) damaged("\"channels\" needs to be 1 or 3");
  return recipe;
}

ColumnRecipe parse_column(const json& entry) {
  ColumnRecipe column = entry.contains("values") ? ColumnRecipe{entry.at("name"), 0, 0, "", entry.at("values")}
                                                 : ColumnRecipe{entry.at("name"), entry.at("mean"),
                                                                entry.at("deviation"), entry.value("unit", "")};
  if (!column.is_text() && column.deviation <= 0) damaged(quote(column.name) + " needs values, or a deviation above 0");
  return column;
}

}  // namespace

std::string write_recipe(const Recipe& recipe) {
  json result = {{"version", recipe.version}};
  if (const auto& images = recipe.images) {
    result["images"] = {
        {"channels", images->channels}, {"height", images->height}, {"width", images->width}, {"bits", images->bits}};
  }
  for (const ColumnRecipe& column : recipe.columns) {
    const json text = {{"name", column.name}, {"values", column.values}};
    const json numbers = {
        {"name", column.name}, {"mean", column.mean}, {"deviation", column.deviation}, {"unit", column.unit}};
    result["columns"].push_back(column.is_text() ? text : numbers);
  }
  if (recipe.cells > 0) result.update({{"cells", recipe.cells}, {"label_cell", recipe.label_cell}});
  return result.dump();
}

Recipe parse_recipe(const std::string& text) try {
  const json stored = json::parse(text);
  const std::int64_t version = whole_number(stored, "version", 1, INT32_MAX);
  if (version > kRecipeVersion) {
    throw norma::Error(fmt::format("the checkpoint's recipe for data has version {}, but this program reads up to {}",
                                   version, kRecipeVersion));
  }
  if (stored.contains("images")) return {version, parse_images(stored.at("images"))};
  Recipe recipe{version};
  for (const json& entry : stored.at("columns")) recipe.columns.push_back(parse_column(entry));
  if (recipe.columns.empty()) damaged("it has no columns");
  if (!stored.contains("cells")) return recipe;
  recipe.cells = whole_number(stored, "cells", 1, kMaxColumns);
  recipe.label_cell = whole_number(stored, "label_cell", 1, recipe.cells);
  return recipe;
} catch (const json::exception& error) {
  damaged(error.what());
}

}  // namespace example
