#include "examples/apps/data/recipe.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <norma/error.hpp>

#include "examples/apps/data/limits.hpp"
#include "examples/apps/data/text.hpp"

namespace example {
namespace {

using nlohmann::json;

constexpr int kRecipeVersion = 1;

[[noreturn]] void damaged(std::string_view cause) {
  throw norma::Error(fmt::format("the checkpoint's recipe for data is damaged: {}", printable(cause.substr(0, 200))));
}

std::int64_t whole_number(const json& object, const char* name, std::int64_t most) {
  const json& value = object.at(name);
  if (!value.is_number_unsigned() || value.get<double>() < 1 || value.get<double>() > static_cast<double>(most)) {
    damaged(fmt::format("\"{}\" needs to be a whole number from 1 to {}", name, most));
  }
  return value.get<std::int64_t>();
}

ImageRecipe parse_images(const json& images) {
  const ImageRecipe recipe{whole_number(images, "channels", 3), whole_number(images, "height", kMaxSampleBytes),
                           whole_number(images, "width", kMaxSampleBytes)};
  if (recipe.channels == 2) damaged("\"channels\" needs to be 1 or 3");
  if (recipe.height > kMaxSampleBytes / recipe.width) damaged("its images are too large");
  return recipe;
}

TableRecipe parse_columns(const json& columns) {
  if (!columns.is_array() || columns.empty() || std::ssize(columns) > kMaxColumns) {
    damaged(fmt::format("\"columns\" needs to be a list of 1 to {} columns", kMaxColumns));
  }
  TableRecipe recipe;
  for (const json& entry : columns) {
    ColumnRecipe& column = recipe.emplace_back();
    entry.at("name").get_to(column.name);
    if (entry.contains("values")) {
      entry.at("values").get_to(column.values);
      if (column.values.empty()) damaged(fmt::format("column {} has no values", quote(column.name)));
    } else {
      entry.at("mean").get_to(column.mean);
      entry.at("deviation").get_to(column.deviation);
      if (column.deviation <= 0) damaged(fmt::format("column {} needs a deviation above 0", quote(column.name)));
    }
  }
  return recipe;
}

}  // namespace

std::string write_recipe(const Recipe& recipe) {
  json result = {{"version", kRecipeVersion}};
  if (const auto* images = std::get_if<ImageRecipe>(&recipe)) {
    result["images"] = {{"channels", images->channels}, {"height", images->height}, {"width", images->width}};
    return result.dump();
  }
  for (const ColumnRecipe& column : std::get<TableRecipe>(recipe)) {
    result["columns"].push_back(
        column.is_text() ? json{{"name", column.name}, {"values", column.values}}
                         : json{{"name", column.name}, {"mean", column.mean}, {"deviation", column.deviation}});
  }
  return result.dump();
}

Recipe parse_recipe(const std::string& text) {
  try {
    const json recipe = json::parse(text);
    if (const std::int64_t version = whole_number(recipe, "version", INT32_MAX); version != kRecipeVersion) {
      throw norma::Error(fmt::format("the checkpoint's recipe for data has version {}, but this program reads {}",
                                     version, kRecipeVersion));
    }
    if (recipe.contains("images")) return parse_images(recipe.at("images"));
    return parse_columns(recipe.at("columns"));
  } catch (const json::exception& error) {
    damaged(error.what());
  }
}

}  // namespace example
