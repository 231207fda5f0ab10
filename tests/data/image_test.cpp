// Folders of images, and IDX files as new data.
#include "examples/apps/data/image.hpp"

#include <stb_image_write.h>
#include <sys/stat.h>

#include <sstream>

#include "tests/data/scratch.hpp"

using namespace data_test;
using namespace std::string_literals;

namespace {

/// A file of pixels [height, width, channels].
std::string encode(std::string_view format, const Tensor& pixels) {
  const std::vector<std::uint8_t> bytes = pixels.to_vector<std::uint8_t>();
  const int height = static_cast<int>(pixels.size(0)), width = static_cast<int>(pixels.size(1));
  const int channels = static_cast<int>(pixels.size(2));
  std::string file;
  const auto append = [](void* to, void* part, int size) {
    static_cast<std::string*>(to)->append(static_cast<char*>(part), size);
  };
  if (format == "png") stbi_write_png_to_func(append, &file, width, height, channels, bytes.data(), 0);
  if (format == "bmp") stbi_write_bmp_to_func(append, &file, width, height, channels, bytes.data());
  if (format == "jpg") stbi_write_jpg_to_func(append, &file, width, height, channels, bytes.data(), 100);
  if (format == "ppm") file = fmt::format("P6 {} {} 255\n", width, height) + std::string(bytes.begin(), bytes.end());
  return file;
}

std::string plain(std::string_view format, std::initializer_list<double> colour, int height = 5, int width = 7) {
  return encode(format, tensor(colour).expand({height, width, colour.size()}));
}

/// Of fewer than 256 bytes, and with no checksum.
std::string png_chunk(const std::string& type, const std::string& bytes) {
  return "\0\0\0"s + static_cast<char>(bytes.size()) + type + bytes + "\0\0\0\0"s;
}

std::string recipe(int channels, int height, int width) {
  return fmt::format(R"({{"version":2,"images":{{"channels":{},"height":{},"width":{}}}}})", channels, height, width);
}

void add_classes(const Scratch& scratch, const std::string& part = "") {
  for (int i = 0; i < 5; ++i) {
    scratch.write(fmt::format("{}dark/{}.png", part, i), plain("png", {10}, 1 + 9 * i, 20));
    scratch.write(fmt::format("{}light/{}.PNG", part, i), plain("png", {200}));
  }
}

}  // namespace

CPU_TEST("data: a folder with a subfolder of images for each class") {
  const Scratch scratch;
  add_classes(scratch);
  for (const char* other : {"dark/.hidden.png", "dark/Thumbs.db", ".git/a.png", "__MACOSX/dark/0.png", "README",
                            "light/notes.txt", "out/metrics.csv"}) {
    scratch.write(other, "not an image");
  }
  const Dataset grey = read_dataset({.path = scratch.path, .image_size = 4});
  CHECK(grey.class_names == Strings{"dark", "light"});
  CHECK(grey.train.x.shape() == Shape{8, 1, 4, 4});
  CHECK(grey.test.x.shape() == Shape{2, 1, 4, 4});
  for (const Samples& part : {grey.train, grey.test}) {
    CHECK(distance(part.x, (10 + 190 * part.labels).reshape({-1, 1, 1, 1}).expand(part.x.shape())) == 0);
  }
  CHECK_NOTE(grey, "README\" and 3 more");

  scratch.write("r\xe9\x64/deeper/a.JPeG", plain("jpg", {250, 0, 0}));
  const Dataset colour = read_dataset({.path = scratch.path, .image_size = 4});
  CHECK(colour.class_names == Strings{"dark", "light", "r\\xe9d"});
  CHECK(colour.train.x.shape() == Shape{9, 3, 4, 4});

  const Inputs inputs = read_inputs(scratch.path / "light", colour.recipe);
  CHECK(inputs.source == "file");
  CHECK(inputs.names.back() == scratch.path / "light/4.PNG");
  CHECK(distance(inputs.samples.x, full({5, 3, 4, 4}, 200)) == 0);
}

CPU_TEST("data: a folder with parts for training and for the test") {
  const Scratch scratch;
  add_classes(scratch, "Train/");
  scratch.write("test/unlabelled.png", plain("png", {0}));
  CHECK(read_dataset({scratch.path}).test.size() == 2);
  add_classes(scratch, "val/");
  const Dataset data = read_dataset({scratch.path});
  CHECK(data.train.size() == 10);
  CHECK(values(data.test.labels) == Values{0, 0, 0, 0, 0, 1, 1, 1, 1, 1});
  CHECK_NOTE(data, "passing over \"" + (scratch.path / "test").string());
  scratch.write("val/new/a.png", plain("png", {0}));
  CHECK_ERROR(read_dataset({scratch.path}), "new\" is a class that the training part lacks");

  const Scratch vehicles;
  for (const char* name : {"train/1.png", "train/2.png", "test/1.png"}) vehicles.write(name, plain("png", {0}));
  CHECK(read_dataset({vehicles.path}).class_names == Strings{"test", "train"});
}

CPU_TEST("data: the pixels of each kind of image") {
  const Scratch scratch;
  const auto pixels = [&](const std::string& file, int channels, int height = 1, int width = 1) {
    return read_inputs(scratch.write("image", file), recipe(channels, height, width)).samples.x;
  };
  const Tensor ramp = arange(18).reshape({2, 3, 3}) * 14;
  for (const char* format : {"png", "bmp", "ppm"}) {
    CHECK(values(pixels(encode(format, ramp), 3, 2, 3)) == values(ramp.permute({2, 0, 1})));
  }
  const std::string top_row_first = encode("bmp", ramp).replace(22, 4, "\xfe\xff\xff\xff");
  CHECK(values(pixels(top_row_first, 3, 2, 3).slice(2, 0, 1)) == values(ramp.slice(0, 1, 2).permute({2, 0, 1})));
  CHECK(distance(pixels(plain("jpg", {200, 100, 50}), 3), {200, 100, 50}) < 0.03);
  CHECK(values(pixels(plain("png", {0, 255, 0}), 1)) == Values{149});
  CHECK(values(pixels(plain("png", {9, 8, 7, 255}), 3)) == Values{9, 8, 7});
  CHECK(values(pixels(plain("png", {9, 8, 7, 0}), 3)) == Values{128, 128, 128});
  CHECK(values(pixels(plain("png", {0, 128}), 1)) == Values{64});
  // One pixel of two bytes, named 16-bit grey in place of 8-bit grey with alpha. stb checks no checksum.
  CHECK(values(pixels(plain("png", {0xab, 0xcd}, 1, 1).replace(24, 2, "\x10\0"s), 1)) == Values{0xab});
  CHECK(values(pixels("GIF89a\1\0\1\0\x80\0\0\1\2\3\0\0\0,\0\0\0\0\1\0\1\0\0\2\2\x44\1\0;"s, 3)) == Values{1, 2, 3});

  CHECK(values(pixels("P5 3 1 15\n\0\5\x0f"s, 1, 1, 3)) == Values{0, 85, 255});
  CHECK(values(pixels("P6\n# 9 9\r1 1 #\n100\n\n\x32\x64\xff", 3)) == Values{26, 128, 255});
  CHECK(values(pixels("P6 1 1 1\n\0\1\0"s, 1)) == Values{149});
  CHECK(values(pixels("P5 20 20 3\n" + std::string(400, 1), 1, 20, 20)) == Values(400, 85));

  // A photo that shows 1 2 3 above 4 5 6 as it is stored, under each Exif orientation.
  const Tensor blocks = (arange(6) * 40 + 40).reshape({2, 1, 3, 1}).expand({2, 8, 3, 8}).reshape({16, 24, 1});
  const std::vector<Values> upright = {{1, 2, 3, 4, 5, 6}, {3, 2, 1, 6, 5, 4}, {6, 5, 4, 3, 2, 1}, {4, 5, 6, 1, 2, 3},
                                       {1, 4, 2, 5, 3, 6}, {4, 1, 5, 2, 6, 3}, {6, 3, 5, 2, 4, 1}, {3, 6, 2, 5, 1, 4}};
  for (char code = 1; code <= 8; ++code) {
    const std::string tiff = code % 2 == 0 ? "MM\0*\0\0\0\x08\0\1\1\x12\0\3\0\0\0\1\0"s + code + "\0\0"s
                                           : "II*\0\x08\0\0\0\1\0\x12\1\3\0\1\0\0\0"s + code + "\0\0\0"s;
    const std::string photo = encode("jpg", blocks).insert(20, "\xff\xe1\0\x1e\x45xif\0\0"s + tiff);
    for (const std::string& file : {photo, encode("png", blocks).insert(33, png_chunk("eXIf", tiff))}) {
      const Tensor x = code <= 4 ? pixels(file, 1, 16, 24) : pixels(file, 1, 24, 16);
      CHECK(values((x.slice(2, 4, 24, 8).slice(3, 4, 24, 8) / 40 + 0.5).to(DType::i32)) == upright[code - 1]);
    }
  }
}

CPU_TEST("data: 16-bit images are scaled by the bits that they use") {
  const Scratch scratch;
  const auto deep = [](int value) {
    return plain("png", {double(value >> 8), double(value & 255)}).replace(24, 2, "\x10\0"s);
  };
  const auto read = [&](int dark, int light, int bits = 0) {
    for (const char* name : {"1.png", "2.png"}) {
      scratch.write("set/dark/"s + name, deep(dark));
      scratch.write("set/light/"s + name, deep(light));
    }
    return read_dataset({.path = scratch.path / "set", .image_size = 1, .hints = {.image_bits = bits}});
  };
  CHECK(values(read(10, 200).train.x) == Values{10, 200});
  CHECK(values(read(0, 0xabcd).train.x) == Values{0, 0xab});
  CHECK_ERROR(read(0x123, 0xabcd), "dark/1.png\" uses 9 of its 16 bits, and so is too dark for the scale of 16 bits");
  CHECK(values(read(0x123, 0xabcd, 12).train.x) == Values{0x12, 255});

  const Dataset scans = read(0x123, 0xabc);
  CHECK(values(scans.train.x) == Values{0x12, 0xab});
  CHECK(values(scratch.inputs(deep(0x345), scans.recipe)) == Values{0x34});
  CHECK(values(scratch.inputs(plain("png", {7}), scans.recipe)) == Values{7});
  CHECK_ERROR(scratch.inputs(deep(0x3456), scans.recipe), "too bright for the scale of 12 bits. Give --image-bits 14");
  CHECK_ERROR(scratch.inputs(deep(0xabc), recipe(1, 1, 1)), "too dark for the scale of 16 bits. Give --image-bits 12");
  CHECK(values(scratch.inputs(deep(0xabc), recipe(1, 1, 1), {.image_bits = 12})) == Values{0xab});
}

CPU_TEST("data: a CMYK photo has its colours, with or without Adobe's segment") {
  // One block for each ink. Each table of codes has the one code 0, for 7 bits of a mean and for the end of a block.
  const auto photo = [](const std::string& segment) {
    const std::string one_code = "\1" + std::string(15, '\0');
    return "\xff\xd8" + segment + "\xff\xdb\0\x43\0"s + std::string(64, 8) +
           "\xff\xc0\0\x14\x08\0\x08\0\x08\4C\x11\0M\x11\0Y\x11\0K\x11\0\xff\xc4\0\x26\0"s + one_code + "\7\x10" +
           one_code + "\0\xff\xda\0\x0e\4C\0M\0Y\0K\0\0\x3f\0\x5c\x0e\x87\x4f\xef\xff\xd9"s;
  };
  const std::string adobe = "\xff\xee\0\x0e"s + "Adobe\0\x64\0\0\0\0"s;
  const Scratch scratch;
  CHECK(values(scratch.inputs(photo(""), recipe(3, 1, 1))) == Values{220, 30, 30});
  CHECK(values(scratch.inputs(photo(adobe + '\0'), recipe(3, 1, 1))) == Values{220, 30, 30});
  CHECK(values(scratch.inputs(photo(adobe + '\2'), recipe(3, 1, 1))) == Values{172, 0, 209});  // as YCCK
}

CPU_TEST("data: the Exif tag is found behind other segments, and a thumbnail's or a broken one is passed over") {
  const auto segment = [](char marker, const std::string& bytes) {
    return "\xff"s + marker + '\0' + static_cast<char>(bytes.size() + 2) + bytes;
  };
  const auto exif = [&](const std::string& directories) {
    return segment('\xe1', "Exif\0\0MM\0*\0\0\0\x08"s + directories);
  };
  const auto is_turned = [](const std::string& segments) {
    std::istringstream file("\xff\xd8" + segments);
    return read_image_facts(file, file.str().size()).orientation == 6;
  };
  // A directory of one entry, which holds the orientation 6 as one 16-bit number.
  const std::string turned = "\0\1\1\x12\0\3\0\0\0\1\0\6\0\0"s;
  const std::string xmp = segment('\xe1', "http://ns.adobe.com/xap/1.0/\0"s);
  for (char marker = '\xe0'; marker != '\xf0'; ++marker) {
    for (std::size_t size = 0; size < 16; ++size) {
      CHECK(is_turned(segment(marker, std::string(size, 'x')) + xmp + exif(turned)));
    }
  }
  for (const std::string& before : {segment('\xfe', "a comment"), segment('\xdb', "\xff\xda"), segment('\xc0', "size"),
                                    "\xff\xff"s, xmp + "\0\0"s, exif("\0\0\0\0\0\0"s)}) {
    CHECK(is_turned(before + exif(turned)));
  }
  CHECK(is_turned(exif(turned).replace(9, 1, "\xff")));
  CHECK(is_turned(exif("\0\1\1\x12\0\4\0\0\0\1\0\0\0\6"s)));  // as a 32-bit number
  CHECK(!is_turned(segment('\xda', "") + exif(turned)));
  // The photo's directory is empty, and points to the thumbnail's at byte 14.
  CHECK(!is_turned(exif("\0\0\0\0\0\x0e"s + turned + "\0\0\0\0"s)));
  for (std::size_t size = 0; size + 2 < turned.size(); ++size) CHECK(!is_turned(exif(turned.substr(0, size))));
}

CPU_TEST("data: a PNG file may have Exif after its pixels, or as text") {
  const auto is_turned = [](const std::string& chunks) {
    std::string bytes = plain("png", {0});
    std::istringstream file(bytes.insert(bytes.size() - 12, chunks));
    return read_image_facts(file, file.str().size()).orientation == 6;
  };
  const std::string tiff = "MM\0*\0\0\0\x08\0\1\1\x12\0\3\0\0\0\1\0\6\0\0"s;
  CHECK(is_turned(png_chunk("eXIf", tiff)));
  CHECK(is_turned(png_chunk("eXIf", "Exif\0\0"s + tiff)));

  const std::string text = "\nexif\n      28\n4578696600004d4d002a00000008\n0001011200030000000100060000\n";
  std::string packed(200, '\0');
  uLongf size = packed.size();
  compress(reinterpret_cast<Bytef*>(packed.data()), &size, reinterpret_cast<const Bytef*>(text.data()), text.size());
  const std::string as_text = png_chunk("tEXt", "Raw profile type APP1\0"s + text);
  CHECK(is_turned(as_text));
  CHECK(is_turned(png_chunk("zTXt", "Raw profile type exif\0\0"s + packed.substr(0, size))));
  CHECK(!is_turned(png_chunk("tEXt", "Comment\0"s + text)));
  CHECK(!is_turned(as_text + png_chunk("eXIf", std::string(tiff).replace(19, 1, "\1"))));
}

CPU_TEST("data: a broken image is named, and so is what would never end") {
  const Scratch scratch;
  add_classes(scratch);
  const auto check = [&](const std::string& name, const std::string& cause) {
    CHECK_ERROR(read_dataset({scratch.path}), name + "\" " + cause);
    fs::remove(scratch.path / name);
  };
  const auto check_file = [&](const std::string& bytes, const std::string& cause) {
    scratch.write("dark/bad.png", bytes);
    check("dark/bad.png", cause);
  };
  manual_seed(1);
  for (const char* format : {"png", "bmp", "jpg", "ppm"}) {
    const std::string whole = encode(format, rand({16, 16, 3}) * 255);
    check_file(whole.substr(0, whole.size() - 30), "is broken");
  }
  check_file("", "is not a PNG");
  check_file("<html>", "is not a PNG");
  check_file("P6 20000 20000 255\n", "claims 20000 by 20000 pixels");
  check_file("P5 1 1 65535\n12", "is a PGM or PPM image of 16 bits");
  check_file("P5 1 1 15\nx", "is broken: it has a value above its maximum of 15");
  check_file("P5 1 1 0\nx", "is broken: its header");
  check_file(plain("png", {0}).replace(16, 8, 8, '\x7f'), "is broken: its header");
  const std::string noise = encode("png", rand({700, 700, 3}) * 255);
  check_file(plain("png", {0}).substr(0, 33) + noise.substr(33),
             "is broken: it unpacks to more than its 7 by 5 pixels");
  CHECK(read_inputs(scratch.write("noise.png", noise), recipe(1, 2, 2)).samples.size() == 1);

  REQUIRE(mkfifo((scratch.path / "dark/pipe.png").c_str(), 0600) == 0);
  check("dark/pipe.png", "is a pipe or a device");
  fs::create_directory_symlink(".", scratch.path / "dark/loop");
  check("dark/loop", "is reached for the second time");
  fs::create_symlink("self.png", scratch.path / "dark/self.png");
  check("dark/self.png", "cannot be opened");

  CHECK_ERROR(read_dataset({.path = scratch.path, .image_size = 0}), "needs to be from 1 to 4096");
  CHECK_ERROR(read_dataset({scratch.path / "dark"}), "has neither IDX files nor a subfolder");
  for (int i = 0; i < 510; ++i) fs::create_symlink("0.png", scratch.path / fmt::format("dark/link{}.png", i));
  CHECK_ERROR(read_dataset({.path = scratch.path, .image_size = 4096}), "more than the limit of 8 GiB");
  scratch.write("dark/one.png", "");
  scratch.write("light/two.png", "");
  CHECK_ERROR(read_dataset({scratch.path}), "one.png");
  CHECK_ERROR(read_dataset({scratch.path}), "two.png");
}

CPU_TEST("data: IDX files with no test part, and as new data") {
  const Scratch scratch;
  const fs::path images =
      scratch.append_gzip("train-images-idx3-ubyte.gz", "\0\0\x08\3\0\0\0\4\0\0\0\1\0\0\0\2\0\0\1\1\0\0\1\1"s);
  scratch.write("train-labels-idx1-ubyte", "\0\0\x08\1\0\0\0\4\0\1\0\1"s);
  const Dataset data = read_dataset({scratch.path});
  for (const Samples& part : {data.train, data.test}) {
    CHECK(part.x.shape() == Shape{2, 1, 1, 2});
    CHECK(values(part.x.slice(3, 0, 1)) == values(part.labels));
  }
  const Inputs inputs = read_inputs(images, data.recipe);
  CHECK(inputs.source == "index");
  CHECK(inputs.names == Strings{"0", "1", "2", "3"});
  CHECK(values(inputs.samples.x) == Values{0, 0, 1, 1, 0, 0, 1, 1});
  CHECK(read_inputs(images, recipe(3, 1, 2)).samples.x.shape() == Shape{4, 3, 1, 2});
  CHECK(read_inputs(scratch.write("a.png", plain("png", {7})), data.recipe).samples.x.shape() == Shape{1, 1, 1, 2});
  CHECK_ERROR(read_inputs(images, recipe(1, 2, 2)), "size of the training images");
}
