"""Two hosts on this machine: network, host-name and mount namespaces, joined only to each other."""

import contextlib
import os
import signal
import subprocess
import sys
import uuid

import pytest
from mounts import bindfs, require_root_and, wait_until
from support import HERE

ADDRESSES = {"first": "10.0.0.1", "second": "10.0.0.2"}

# Its arguments are the host's name, a hosts file, the host's mount, where that appears, and a command.
ENTER = 'hostname "$1" && mount --bind "$2" /etc/hosts && mount --bind "$3" "$4" && shift 4 && exec "$@"'


def ip(*arguments):
    return subprocess.run(["ip", *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout


class Host:
    def __init__(self, name, namespace, folder, mount):
        self.name = name
        self.namespace = namespace
        self.log = folder / f"{name}.output"
        self.setup = (name, folder / "hosts", mount, folder / "shared")
        self.processes = []

    def start(self, *command):
        enter = (
            "ip",
            "netns",
            "exec",
            self.namespace,
            "unshare",
            "--uts",
            "--mount",
            "sh",
            "-c",
            ENTER,
            "sh",
        )
        paths = os.pathsep.join([str(HERE), *sys.path])
        environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "eth0"}
        with self.log.open("a") as log:
            arguments = map(str, (*enter, *self.setup, *command))
            self.processes.append(subprocess.Popen([*arguments], env=environment, stdout=log, stderr=log))
        return self.processes[-1]

    def kill(self):
        """Kills all that runs on the host, and so torchrun's workers too, which leave its process group."""

        def kill_the_rest():
            ids = ip("netns", "pids", self.namespace).split()
            for process_id in ids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(process_id), signal.SIGKILL)
            return not ids

        for process in self.processes:
            process.kill()
        wait_until(kill_the_rest, f"nothing runs on the {self.name} host")
        for process in self.processes:
            process.wait()


@contextlib.contextmanager
def two_hosts(folder):
    """Each host sees `folder`/disk at `folder`/shared, through a mount with its own cache and locks."""
    require_root_and("ip", "unshare", "hostname")
    for name in ("disk", "shared"):
        (folder / name).mkdir()
    names = [f"{address} {name}\n" for name, address in ADDRESSES.items()]
    (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *names]))
    with contextlib.ExitStack() as stack:
        hosts = []
        for name in ADDRESSES:
            mount = stack.enter_context(bindfs(folder / "disk", folder / name, cache_seconds=1))
            namespace = f"ckpt-test-{uuid.uuid4().hex[:12]}"
            made = subprocess.run(
                ["ip", "netns", "add", namespace], capture_output=True, text=True, check=False
            )
            if made.returncode != 0:
                pytest.skip(f"needs network namespaces: {made.stderr.strip()}")
            stack.callback(ip, "netns", "delete", namespace)
            hosts.append(Host(name, namespace, folder, mount))
            stack.callback(hosts[-1].kill)
        first, second = (it.namespace for it in hosts)
        ip("-n", first, "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", second)
        for host in hosts:
            ip("-n", host.namespace, "address", "add", f"{ADDRESSES[host.name]}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip("-n", host.namespace, "link", "set", device, "up")
        yield hosts
