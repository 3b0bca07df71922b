#pragma once

#include "fs/descriptor.hpp"

// Keeps a command that root runs, from cron for example, from locking a user out of their own run. These
// functions do what they can and report nothing, because many file systems have no owners or modes to set.
namespace ckpt::internal {

// If this process is root, gives the file or directory that it has just created at `path` to the owner of the
// directory that holds it. A group that may write to that directory may then write to the new entry too.
void give_to_directory_owner(const Descriptor& created, const Path& path);

// Gives `created` the owner, group, mode and access list of the regular file `model`, if that exists.
void copy_access(const Path& model, const Descriptor& created);

// Creates an empty file for the directory's owner, unless the name is taken. The file gets the permissions in
// `least_mode` whatever the umask is. Throws SystemError if it can't be created.
void create_if_missing(const Path& path, mode_t least_mode = 0);

}  // namespace ckpt::internal
