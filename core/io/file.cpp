#include "core/io/file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <norma/files.hpp>
#include <system_error>

#include "core/base/fail.hpp"

namespace norma {
namespace io {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

/// Repeats a system call that a signal cut short.
template <class Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

Descriptor open_file(const std::filesystem::path& path, int flags, mode_t mode = 0) {
  // Without O_NONBLOCK, opening a pipe waits for its other end.
  return Descriptor(uninterrupted([&] { return open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, mode); }));
}

/// At most `limit` bytes of `text`, with no UTF-8 character split.
std::string_view head(std::string_view text, std::size_t limit) {
  if (text.size() <= limit) return text;
  while (limit > 0 && (text[limit] & 0xC0) == 0x80) --limit;
  return text.substr(0, limit);
}

const char* irregularity(const struct stat& status) {
  return S_ISDIR(status.st_mode) ? "it is a folder" : "it is a device, a pipe or a socket, but needs to be a file";
}

}  // namespace

std::string quote(std::string_view text) {
  const std::string_view shown = head(text, 200);
  return fmt::format("{:?}{}", shown, shown.size() < text.size() ? "..." : "");
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

InputFile::InputFile(std::string_view op, std::filesystem::path path)
    : op_(op), path_(std::move(path)), file_(open_file(path_, O_RDONLY)) {
  struct stat status = {};
  if (!file_ || fstat(file_.get(), &status) != 0) refuse(last_error());
  if (!S_ISREG(status.st_mode)) refuse(irregularity(status));
  size_ = status.st_size;
}

void InputFile::read(char* bytes, std::size_t count) {
  while (count > 0) {
    const ssize_t done = uninterrupted([&] { return ::read(file_.get(), bytes, count); });
    if (done <= 0) refuse(done < 0 ? last_error() : "it became shorter while it was being read");
    bytes += done;
    count -= done;
  }
}

void InputFile::refuse(std::string_view cause) const {
  fail("{}: {:?} cannot be read: {}", op_, path_.string(), cause);
}

Replacement::Replacement(std::string_view op, std::filesystem::path path) : op_(op), path_(std::move(path)) {
  find_target();
  draft_ = target_.parent_path() / fmt::format(".{}.norma-tmp", head(target_.filename().native(), 200));
  create_draft();
}

Replacement::~Replacement() {
  if (file_) unlink(draft_.c_str());
}

void Replacement::find_target() {
  if (struct stat old = {}; stat(path_.c_str(), &old) == 0) {
    if (!S_ISREG(old.st_mode)) refuse(irregularity(old));
    // A rename would pass over the protection of a read-only file.
    if (faccessat(AT_FDCWD, path_.c_str(), W_OK, AT_EACCESS) != 0) refuse(last_error());
    old_file_ = old;
  } else if (errno != ENOENT || !path_.has_filename()) {
    refuse(last_error());
  }
  // A link stays, even a dangling one, and the file that it names is replaced. stat() has refused a loop.
  target_ = "." / path_;
  for (std::error_code not_a_link; !not_a_link;) {
    const std::filesystem::path next = read_symlink(target_, not_a_link);
    if (!not_a_link) target_ = target_.parent_path() / next;
  }
}

void Replacement::create_draft() {
  while (!file_) {
    if (Descriptor created = open_file(draft_, O_WRONLY | O_CREAT | O_EXCL, old_file_ ? 0600 : 0666)) {
      if (lock_draft(created)) file_ = std::move(created);
      continue;
    }
    if (errno != EEXIST) refuse(last_error());
    // NFS locks only a file that is open for writing.
    const Descriptor found = open_file(draft_, O_RDWR | O_NOFOLLOW);
    const bool cleared = found ? !lock_draft(found) || unlink(draft_.c_str()) == 0 : errno == ENOENT;
    if (!cleared) refuse(fmt::format("{:?} is in the way: {}", draft_.string(), last_error()));
  }
}

/// Waits for the lock, and says whether `file` is still the draft: the writer before may have renamed or removed it.
bool Replacement::lock_draft(const Descriptor& file) const {
  // On a file system without locks this fails, and a single writer is served all the same.
  uninterrupted([&] { return flock(file.get(), LOCK_EX); });
  struct stat held = {}, named = {};
  if (fstat(file.get(), &held) == 0 && lstat(draft_.c_str(), &named) == 0) return held.st_ino == named.st_ino;
  if (errno != ENOENT && errno != ESTALE) refuse(last_error());
  return false;
}

void Replacement::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t done = uninterrupted([&] { return ::write(file_.get(), bytes.data(), bytes.size()); });
    if (done < 0) refuse(last_error());
    bytes.remove_prefix(done);
  }
}

void Replacement::commit() {
  if (old_file_) {
    // Only root may give a file away, and some file systems have neither owners nor modes.
    const auto give = [&](uid_t user) { return fchown(file_.get(), user, old_file_->st_gid) == 0; };
    if (!give(old_file_->st_uid)) give(geteuid());
    fchmod(file_.get(), old_file_->st_mode & 0777);
  }
  const auto flush = [](const Descriptor& file) {
    return uninterrupted([&] { return fsync(file.get()); }) == 0 || errno == EINVAL;  // EINVAL: it needs none
  };
  if (!flush(file_) || rename(draft_.c_str(), target_.c_str()) != 0) refuse(last_error());
  file_ = Descriptor();
  // The new name outlasts a power cut only once its folder is on the disk.
  if (const Descriptor folder = open_file(target_.parent_path(), O_RDONLY | O_DIRECTORY); folder && !flush(folder)) {
    fail("{}: {:?} is written, but may not be on the disk: {}", op_, path_.string(), last_error());
  }
}

void Replacement::refuse(std::string_view cause) const {
  fail("{}: {:?} cannot be written: {}", op_, path_.string(), cause);
}

}  // namespace io

void write_file(const std::filesystem::path& path, std::string_view bytes) {
  io::Replacement file("write_file", path);
  file.write(bytes);
  file.commit();
}

}  // namespace norma
