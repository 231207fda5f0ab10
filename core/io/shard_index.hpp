// The index of a checkpoint that is split into several safetensors files, from its JSON text.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace norma::io {

/// The names of the tensors in each shard, by the shard's path from the index's folder.
using ShardIndex = std::map<std::string, std::vector<std::string>>;

/// Throws unless there is a tensor, each is listed once, and no path leaves the folder. The error gives only the cause.
ShardIndex parse_shard_index(std::string text);

}  // namespace norma::io
