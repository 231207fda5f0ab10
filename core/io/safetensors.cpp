// A safetensors file: the header's length in eight bytes, the header, and the tensors' elements.
// A large checkpoint is several such files, its shards, and an index that names them.
#include <algorithm>
#include <bit>
#include <norma/create.hpp>
#include <system_error>

#include "core/io/file.hpp"
#include "core/io/header.hpp"
#include "core/io/shard_index.hpp"
#include "core/tensor/tensor_impl.hpp"

namespace norma {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

using Length = std::array<char, sizeof(std::uint64_t)>;

/// Elements pass between the file and a device through a buffer of this size, unless they can be read in place.
constexpr std::uint64_t kPieceBytes = 4 << 20;

/// Calls `visit` with the address of each piece of a contiguous tensor, after giving `piece` that piece's size.
template <class Visit>
void for_each_piece(const Tensor& tensor, std::string& piece, const Visit& visit) {
  const std::uint64_t bytes = tensor.numel() * size_of(tensor.dtype());
  for (std::uint64_t done = 0; done < bytes; done += kPieceBytes) {
    piece.resize(std::min(kPieceBytes, bytes - done));
    visit(static_cast<char*>(detail::array_of(tensor).data) + done);
  }
}

/// A file or borrowed memory may hold any byte for true.
void tidy_booleans(DType dtype, std::string& piece) {
  if (dtype != DType::boolean) return;
  for (char& byte : piece) byte = byte != 0 ? 1 : 0;
}

/// The files that are most often taken for safetensors.
std::string_view other_format(const Length& start) {
  const std::string_view text(start.data(), start.size());
  if (text == "version ") return "; it looks like a Git LFS pointer";
  if (text.starts_with("PK\3\4")) return "; it looks like a zip file, such as torch.save writes";
  return "";
}

/// What `parse` makes of the file's next bytes. Its errors get the file's name.
template <class Parse>
auto parse_next(io::InputFile& file, std::uint64_t bytes, const Parse& parse) {
  std::string text(bytes, ' ');
  file.read(text.data(), text.size());
  try {
    return parse(std::move(text));
  } catch (const Error& error) {
    file.refuse(error.what());
  }
}

io::Header read_header(io::InputFile& file) {
  Length start = {};
  if (file.size() < start.size()) file.refuse(fmt::format("it has {} bytes, too few for a header", file.size()));
  file.read(start.data(), start.size());
  const auto length = std::bit_cast<std::uint64_t>(start);
  const std::uint64_t rest = file.size() - start.size();
  if (length > io::kMaxHeaderBytes) {
    file.refuse(fmt::format("its header claims {} bytes, but the limit is {}{}", length, io::kMaxHeaderBytes,
                            other_format(start)));
  }
  if (length > rest) {
    file.refuse(fmt::format("its header claims {} bytes, but only {} follow{}", length, rest, other_format(start)));
  }
  return parse_next(file, length, [&](std::string text) { return io::parse_header(std::move(text), rest - length); });
}

/// JSON text has no zero byte, and the length of a header has four.
bool is_index(io::InputFile file) {
  Length start = {};
  if (file.size() < start.size()) return false;
  file.read(start.data(), start.size());
  const std::string_view text(start.data(), start.size());
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  return text.find('\0') == text.npos && first != text.npos && text[first] == '{';
}

/// The shards of an index, after checking that their headers agree with it and with each other.
std::vector<std::filesystem::path> shards_of(std::string_view op, const std::filesystem::path& path) {
  io::InputFile index(op, path);
  if (index.size() > io::kMaxHeaderBytes) {
    index.refuse(fmt::format("the index has {} bytes, but the limit is {}", index.size(), io::kMaxHeaderBytes));
  }
  std::vector<std::filesystem::path> paths;
  std::map<std::string, std::string> homes;
  for (const auto& [shard, names] : parse_next(index, index.size(), io::parse_shard_index)) {
    paths.push_back(path.parent_path() / shard);
    if (std::error_code error; !exists(paths.back(), error) && !error) {
      index.refuse(fmt::format("its shard {} is missing, but needs to be in the same folder", io::quote(shard)));
    }
    io::InputFile file(op, paths.back());
    for (const io::Entry& entry : read_header(file).entries) {
      if (const auto [home, is_new] = homes.emplace(entry.name, shard); !is_new) {
        index.refuse(fmt::format("tensor {} is in both {} and {}, but needs to be in one shard", io::quote(entry.name),
                                 io::quote(home->second), io::quote(shard)));
      }
    }
    for (const std::string& name : names) {
      if (const auto home = homes.find(name); home == homes.end() || home->second != shard) {
        index.refuse(fmt::format(
            "it lists tensor {} in {}, which lacks it; the index and the shards need to be of one checkpoint",
            io::quote(name), io::quote(shard)));
      }
    }
  }
  return paths;
}

/// The files that hold the checkpoint at `path`.
std::vector<std::filesystem::path> files_of(std::string_view op, const std::filesystem::path& path) {
  const std::filesystem::path index = path.native() + ".index.json";
  if (std::error_code ignored; !exists(symlink_status(path, ignored)) && exists(index, ignored))
    return shards_of(op, index);
  return is_index(io::InputFile(op, path)) ? shards_of(op, path) : std::vector{path};
}

Tensor read_tensor(io::InputFile& file, const io::Entry& entry, Device device) {
  const io::StoredType& type = *entry.type;
  Tensor tensor = empty(entry.shape, {type.dtype, device});
  if (!device.is_cuda() && type.widen == nullptr && type.dtype != DType::boolean) {
    file.read(static_cast<char*>(detail::array_of(tensor).data), entry.end - entry.begin);
    return tensor;
  }
  std::string piece, stored;
  for_each_piece(tensor, piece, [&](char* elements) {
    if (type.widen != nullptr) {
      stored.resize(piece.size() / size_of(type.dtype) * type.bytes);
      file.read(stored.data(), stored.size());
      type.widen(stored, piece.data());
    } else {
      file.read(piece.data(), piece.size());
      tidy_booleans(type.dtype, piece);
    }
    detail::backend_of(tensor).upload(elements, piece.data(), piece.size());
  });
  return tensor;
}

}  // namespace

void save_safetensors(const std::filesystem::path& path, const StateDict& tensors, const Metadata& metadata) {
  io::Header header;
  std::string text;
  try {
    header = io::plan_header(tensors, metadata);
    text = io::format_header(header);
  } catch (const Error& error) {
    fail("save_safetensors: {}", error.what());
  }
  io::Replacement file("save_safetensors", path);
  const auto length = std::bit_cast<Length>(std::uint64_t{text.size()});
  file.write({length.data(), length.size()});
  file.write(text);
  std::string piece;
  for (const io::Entry& entry : header.entries) {
    const Tensor tensor = detail::packed(tensors.at(entry.name));
    for_each_piece(tensor, piece, [&](const char* elements) {
      detail::backend_of(tensor).download(piece.data(), elements, piece.size());
      tidy_booleans(tensor.dtype(), piece);
      file.write(piece);
    });
  }
  file.commit();
}

StateDict load_safetensors(const std::filesystem::path& path, Device device) {
  StateDict tensors;
  for (const std::filesystem::path& part : files_of("load_safetensors", path)) {
    io::InputFile file("load_safetensors", part);
    for (const io::Entry& entry : read_header(file).entries)
      tensors.emplace(entry.name, read_tensor(file, entry, device));
  }
  return tensors;
}

Metadata load_metadata(const std::filesystem::path& path) {
  Metadata metadata;
  for (const std::filesystem::path& part : files_of("load_metadata", path)) {
    io::InputFile file("load_metadata", part);
    metadata.merge(read_header(file).metadata);
  }
  return metadata;
}

}  // namespace norma
