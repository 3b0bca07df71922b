import os

import pytest
from buckets import Bucket, minio_in, put_rclone_first


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with minio_in(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio, tmp_path, monkeypatch):
    made = Bucket(minio, tmp_path, monkeypatch)
    yield made
    made.link.close()


@pytest.fixture(params=["this rclone", "the system's rclone"])
def any_rclone(request, tmp_path, monkeypatch):
    """Runs the test with the environment's rclone, and with the system's, which on Debian 12 is 1.60."""
    if request.param == "this rclone":
        return
    if not os.path.exists("/usr/bin/rclone"):
        pytest.skip("needs the system's rclone")
    put_rclone_first(tmp_path / "system", monkeypatch, 'exec /usr/bin/rclone "$@"')
