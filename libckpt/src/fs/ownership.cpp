#include "fs/ownership.hpp"

#include <sys/stat.h>
#include <sys/xattr.h>

#include <cerrno>
#include <cstddef>
#include <string>
#include <tuple>

namespace ckpt::internal {
namespace {

constexpr const char* access_list_name = "system.posix_acl_access";

void add_permissions(const Descriptor& file, mode_t permissions) {
  struct stat status{};
  if (::fstat(file.number(), &status) == 0 && (status.st_mode & permissions) != permissions)
    ::fchmod(file.number(), (status.st_mode & ALLPERMS) | permissions);
}

void copy_access_list(const Path& model, const Descriptor& created) {
  std::string list(4096, '\0');
  const ssize_t size = ::lgetxattr(model.c_str(), access_list_name, list.data(), list.size());
  if (size > 0)
    ::fsetxattr(created.number(), access_list_name, list.data(), static_cast<std::size_t>(size), 0);
}

}  // namespace

void give_to_directory_owner(const Descriptor& created, const Path& path) {
  struct stat directory{}, status{};
  if (::geteuid() != 0 || ::stat(path.parent_path().c_str(), &directory) != 0) return;
  // A sticky directory, such as /tmp, is everyone's. Its owner has no claim to what others put there.
  if ((directory.st_mode & S_ISVTX) != 0 || ::fstat(created.number(), &status) != 0) return;
  const bool is_shared = (directory.st_mode & S_IWGRP) != 0 && directory.st_gid != 0;
  if (directory.st_uid == status.st_uid && !is_shared) return;
  if (::fchown(created.number(), directory.st_uid, directory.st_gid) == 0 && is_shared)
    add_permissions(created, S_ISDIR(status.st_mode) ? S_IRWXG : S_IRGRP | S_IWGRP);
}

void copy_access(const Path& model, const Descriptor& created) {
  struct stat wanted{}, status{};
  if (::lstat(model.c_str(), &wanted) != 0 || !S_ISREG(wanted.st_mode)) return;
  if (::fstat(created.number(), &status) != 0) return;
  // These are two calls, because a user who is not root may be allowed to set the group but not the owner.
  const bool has_group = status.st_gid == wanted.st_gid ||
                         ::fchown(created.number(), static_cast<uid_t>(-1), wanted.st_gid) == 0;
  mode_t mode = wanted.st_mode & ACCESSPERMS;
  // What the old group was allowed must not pass to another group, so that one gets what everybody gets.
  if (!has_group) mode = (mode & (S_IRWXU | S_IRWXO)) | (mode & S_IRWXO) << 3;
  if ((status.st_mode & ACCESSPERMS) != mode) ::fchmod(created.number(), mode);
  if (has_group) copy_access_list(model, created);
  if (status.st_uid != wanted.st_uid)
    std::ignore = ::fchown(created.number(), wanted.st_uid, static_cast<gid_t>(-1));
}

void create_if_missing(const Path& path, mode_t least_mode) {
  if (struct stat status{}; ::lstat(path.c_str(), &status) == 0) return;
  try {
    // The file is opened for writing, because rclone's mount can't create a file that is opened for reading.
    const Descriptor file(path, O_WRONLY | O_CREAT | O_EXCL, "create");
    add_permissions(file, least_mode);
    give_to_directory_owner(file, path);
  } catch (const SystemError& error) {
    if (error.number() != EEXIST) throw;
  }
}

}  // namespace ckpt::internal
