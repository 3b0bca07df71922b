"""Real servers for a mirror, on loopback and with dummy keys, and a link to them that a test can watch."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import threading
import time
import uuid

import pytest
from mounts import wait_until

KEY, SECRET = "dummy-key", "dummy-secret"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def answers(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def serving(command, port, log, variables=None):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    environment = os.environ | (variables or {})
    with (
        log.open("w") as output,
        subprocess.Popen([*map(str, command)], env=environment, stdout=output, stderr=output) as server,
    ):
        try:
            wait_until(lambda: answers(port) or server.poll() is not None, f"{command[0]} listens")
            assert server.poll() is None, log.read_text()
            yield server
        finally:
            server.kill()


class Link:
    """Passes connections on to a port. It counts their bytes, and can be slow or down."""

    def __init__(self, target):
        self.sent = self.received = 0
        self.bytes_per_second = None  # Toward the server, for all connections together.
        self.is_down = False
        self._target = target
        self._lock = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        with client, socket.create_connection(("127.0.0.1", self._target)) as server:
            back = threading.Thread(target=self._pass_on, args=(server, client, False), daemon=True)
            back.start()
            self._pass_on(client, server, True)
            back.join()

    def _pass_on(self, source, sink, is_upload):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and not self.is_down:
                with self._lock:
                    self.sent += len(data) if is_upload else 0
                    self.received += 0 if is_upload else len(data)
                    if is_upload and self.bytes_per_second:
                        time.sleep(len(data) / self.bytes_per_second)
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Bucket:
    """A new bucket on the server, which this process and its children reach through `link`."""

    def __init__(self, minio, folder, monkeypatch):
        self.server, self.port = minio
        self.name = f"lab-{uuid.uuid4().hex[:8]}"
        self.url = f"s3://{self.name}/gpt"
        self.link = Link(self.port)
        for name in [it for it in os.environ if it.startswith(("AWS_", "RCLONE_")) and it != "AWS_CA_BUNDLE"]:
            monkeypatch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": self.link.url,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": folder / "aws-config",
            "AWS_SHARED_CREDENTIALS_FILE": folder / "aws-credentials",
            "RCLONE_CONFIG": folder / "rclone.conf",
        }.items():
            monkeypatch.setenv(name, str(value))
        self._rclone = shutil.which("rclone")
        # The server listens a moment before it can make a bucket.
        wait_until(lambda: self.rclone("mkdir", f":s3:{self.name}", check=False) is not None, "it is made")

    def rclone(self, *arguments, check=True):
        """Runs a plain rclone, which goes around the link. Returns None if it fails."""
        settings = {"PROVIDER": "Minio", "ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}
        settings["ENDPOINT"] = f"http://127.0.0.1:{self.port}"
        environment = {f"RCLONE_S3_{name}": it for name, it in settings.items()} | {"RCLONE_CONFIG": ""}
        command = [self._rclone, *map(str, arguments)]
        outcome = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert outcome.returncode == 0 or not check, outcome.stderr
        return outcome.stdout if outcome.returncode == 0 else None

    def names(self):
        return self.rclone("lsf", "-R", "--files-only", f":s3:{self.name}/gpt").splitlines()

    def unfinished_uploads(self):
        found = json.loads(self.rclone("backend", "list-multipart-uploads", f":s3:{self.name}"))
        return [it["Key"] for it in found[self.name] or []]


@contextlib.contextmanager
def minio_in(folder):
    port = free_port()
    variables = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
    variables |= {f"MINIO_{it}": "off" for it in ("UPDATE", "BROWSER", "CALLHOME_ENABLE")}
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]
    with serving(command, port, folder / "log", variables) as server:
        yield server, port


@contextlib.contextmanager
def sftp_server(folder, monkeypatch):
    """Serves `folder`/served as the remote "nas"."""
    port = free_port()
    (folder / "served").mkdir()
    monkeypatch.setenv("RCLONE_CONFIG", str(folder / "rclone.conf"))
    hidden = subprocess.run(["rclone", "obscure", SECRET], capture_output=True, text=True, check=True).stdout
    settings = f"[nas]\ntype = sftp\nhost = 127.0.0.1\nport = {port}\nuser = {KEY}\npass = {hidden}"
    (folder / "rclone.conf").write_text(settings)
    options = ["--addr", f"127.0.0.1:{port}", "--user", KEY, "--pass", SECRET, "--dir-cache-time", "0s"]
    command = ["rclone", "serve", "sftp", *options, "--cache-dir", folder / "cache", folder / "served"]
    with serving(command, port, folder / "sftp.log"):
        yield folder / "served"


def put_rclone_first(folder, monkeypatch, script):
    """Puts a shell script in front of the real rclone, which it finds as "$real"."""
    folder.mkdir()
    (folder / "rclone").write_text(f"#!/bin/sh\nreal='{shutil.which('rclone')}'\n{script}\n")
    (folder / "rclone").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
