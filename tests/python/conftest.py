import shutil
from pathlib import Path

import pytest
from buckets import Bucket, minio_in, put_rclone_first

ONLY_LOOPBACK = r"""
case "$RCLONE_S3_ENDPOINT $*" in
  http://127.0.0.1:*\ *:s3:*) ;;
  *:s3:* | *:gcs:* | *:azureblob:*) echo 'Failed to start: tests reach no cloud' >&2 && exit 1 ;;
esac
exec "$real" "$@"
"""


@pytest.fixture(scope="session", autouse=True)
def no_cloud(tmp_path_factory):
    """A URL in a test must never make rclone look for this machine's credentials, or for a real bucket."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        if shutil.which("rclone"):
            put_rclone_first(tmp_path_factory.mktemp("guard") / "bin", monkeypatch, ONLY_LOOPBACK)
        yield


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
    if not Path("/usr/bin/rclone").exists():
        pytest.skip("needs the system's rclone")
    put_rclone_first(tmp_path / "system", monkeypatch, 'exec /usr/bin/rclone "$@"')
