"""Real FUSE mounts of local folders. Each is a context manager, which skips the test if a tool is missing."""

import contextlib
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest


def require_root_and(*tools):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    if missing := [it for it in tools if not shutil.which(it)]:
        pytest.skip(f"needs {' and '.join(missing)}")


def wait_until(condition, what):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.05)


@contextlib.contextmanager
def mounted(command, place):
    """The command must stay in the foreground, so that there is a process to end."""
    require_root_and(command[0], "fusermount3")
    if not Path("/dev/fuse").exists():
        pytest.skip("needs /dev/fuse")
    place.mkdir()
    log = place.with_suffix(".log")
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            wait_until(lambda: place.is_mount() or server.poll() is not None, f"{place} is mounted")
            assert place.is_mount(), log.read_text()
            yield place
        finally:
            subprocess.run(["fusermount3", "-u", "-z", "-q", place], check=False)
            server.kill()


def bindfs(folder, place, *flags, cache_seconds=0):
    """Caches names, their absence and file sizes, as an NFS client does. Its locks reach no other mount."""
    options = ",".join(f"{it}_timeout={cache_seconds}" for it in ("entry", "negative", "attr"))
    return mounted(["bindfs", "-f", *flags, "-o", options, folder, place], place)


def rclone(folder, place, *options):
    """A file that is written there reaches `folder` some seconds after it was closed."""
    own_files = ["--config", place.with_suffix(".conf"), "--cache-dir", place.with_suffix(".cache")]
    return mounted(
        ["rclone", "mount", "--vfs-cache-mode", "writes", *own_files, *options, folder, place], place
    )
