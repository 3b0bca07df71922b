"""A mirror in a real MinIO, and on a real SFTP server. tests/mirror has the rules, on a directory."""

import shutil
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp
from buckets import KEY, SECRET, put_rclone_first, sftp_server
from mirrored_trainer import holds, numbers_of, train
from mounts import wait_until
from support import assert_same, ckpt_json, run_ckpt, run_python, start_python, steps_in, warnings_in
from test_example import command, run_until, text  # noqa: F401

import ckpt
import ckpt.dcp

pytestmark = pytest.mark.buckets

MILLION = 1 << 20


def test_a_run_resumes_from_its_bucket_and_only_what_is_read_is_downloaded(tmp_path, bucket, caplog):
    train(tmp_path / "first", bucket.url, 1, MILLION)
    assert train(tmp_path / "second", bucket.url, 1, MILLION) == 1
    before = bucket.link.received
    assert holds(ckpt.load(bucket.url, only=["model"]), 1, MILLION)
    assert 4 * MILLION < bucket.link.received - before < 4.2 * MILLION
    assert not warnings_in(caplog)
    assert not any(SECRET.encode() in it.read_bytes() for it in tmp_path.rglob("*") if it.is_file())


@pytest.mark.slow
def test_a_wrong_setup_shows_in_one_line_when_the_manager_is_made(tmp_path, bucket, any_rclone, monkeypatch):
    def refusal(mirror):
        with pytest.raises(ckpt.Error) as raised:
            ckpt.Manager(tmp_path / "run", mirror=mirror)
        assert "\n" not in str(raised.value) and SECRET not in str(raised.value)
        return str(raised.value)

    assert "there is no bucket absent" in refusal("s3://absent/gpt")
    assert "didn't find section" in refusal("rclone:unknown:gpt")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET + "-not")
    assert "check the credentials" in refusal(bucket.url)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "rclone").write_text("A file that can't be run is passed over, as a shell does.")
    assert "apt install rclone" in refusal(bucket.url)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_keys_come_from_a_profile_too(tmp_path, bucket, any_rclone, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    (tmp_path / "aws-credentials").write_text(
        f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    )
    assert ckpt.save(tmp_path / "run", {"step": 1}, step=1, mirror=bucket.url).mirrored


@pytest.fixture(params=["minio", "sftp"])
def url(request, tmp_path, monkeypatch, any_rclone):
    """Its path has characters that mean something to a shell, a URL or rclone's filters."""
    name = "a b;$(c)'\"*?[d]{e}#%20+é:-f"
    if request.param == "minio":
        yield f"{request.getfixturevalue('bucket').url}/{name}"
    else:
        with sftp_server(tmp_path, monkeypatch):
            yield f"rclone:nas:{name}"


@pytest.mark.slow
def test_every_command_takes_a_url(tmp_path, url):
    run = tmp_path / "run $(x): é"
    train(run, url, 3)
    assert [it["mirrored"] for it in ckpt_json("list", run)] == [True] * 3
    expected = ckpt.load(run, 2)
    shutil.rmtree(run)

    listed = ckpt_json("list", url, "--max-age", "1s")
    assert [(it["step"], it["status"]) for it in listed] == [(1, "ok"), (2, "ok"), (3, "ok")]
    assert ckpt_json("inspect", listed[1]["path"])["step"] == 2
    run_ckpt("export", url, 2, "-o", tmp_path / "2.pt")
    assert_same(ckpt.load(tmp_path / "2.pt", only=["model", "optimizer"]), expected)
    run_ckpt("pin", url, 1)
    assert ckpt_json("rollback", url, 2)["latest"]["step"] == 2
    run_ckpt("prune", url, "--keep-last", 1, "--keep-abandoned-for", "0s")
    assert [it["step"] for it in ckpt_json("verify", url)] == [1, 2]
    assert {"saved", "finished", "pinned", "rolled back"} <= {it["event"] for it in ckpt_json("log", url)}
    run_ckpt("report", url, "-o", tmp_path / "run.html")
    assert listed[1]["id"] in (tmp_path / "run.html").read_text()

    assert len(ckpt_json("sync", url, run)["copied"]) == 2
    (run / listed[0]["id"] / "rank-00000.data").write_bytes(b"")
    assert len(ckpt_json("repair", run)["replaced"]) == 1
    assert train(run, None, 4, keep_last=1) == 2
    run_ckpt("sync", run, url)
    assert steps_in(url) == [1, 4]
    assert "holds no run" in run_ckpt("list", url + "-not", expect=1).stderr
    if url.startswith("rclone:"):
        assert len(list((tmp_path / "served").glob("*/step-*"))) == 2


@pytest.mark.slow
def test_killed_and_its_directory_deleted_the_example_resumes_bit_for_bit(tmp_path, bucket, text):  # noqa: F811
    unbroken = run_python(*command(tmp_path / "unbroken", text, "--every", 3))[0].splitlines(keepends=True)
    arguments = command(tmp_path / "run", text, "--every", 3, "--mirror", bucket.url)
    # The signal goes to the whole process group, and the trainer exits only once its last step has arrived.
    preempted, code = run_until(arguments, 7, signal.SIGTERM)
    assert (code, steps_in(bucket.url)[-1]) == (ckpt.EXIT_PREEMPTED, len(preempted))
    shutil.rmtree(tmp_path / "run")
    with start_python(*arguments) as trainer:
        assert trainer.stdout.readline() == unbroken[len(preempted)]
        wait_until(lambda: steps_in(bucket.url)[-1] > len(preempted), "a later step has arrived")
        trainer.kill()
    shutil.rmtree(tmp_path / "run")
    rest = run_python(*arguments)[0].splitlines(keepends=True)
    assert rest == unbroken[len(unbroken) - len(rest) :] and len(rest) < len(unbroken) - len(preempted)
    assert_same(ckpt.load(bucket.url), ckpt.load(tmp_path / "unbroken"))


@pytest.mark.slow
def test_a_frozen_base_is_uploaded_once(tmp_path, bucket):
    base = numbers_of(0, 2 * MILLION)
    for step in range(1, 5):
        state = {"base": base, "adapter": numbers_of(step, 1000)}
        ckpt.save(tmp_path / "run", state, step=step, mirror=bucket.url, major_every=3, keep_last=1)
    assert bucket.link.sent < 1.1 * base.nbytes
    assert [(it.step, it.status) for it in ckpt.Store(bucket.url).verify()] == [(3, "ok"), (4, "ok")]


@pytest.mark.slow
def test_distributed_checkpoint_writes_to_a_mirror_and_reads_from_it(tmp_path, bucket):
    writer = ckpt.dcp.StorageWriter(tmp_path / "run", step=5, mirror=bucket.url)
    dcp.save({"weights": torch.arange(6.0)}, storage_writer=writer, no_dist=True)
    state = {"weights": torch.zeros(6)}
    dcp.load(state, storage_reader=ckpt.dcp.StorageReader(bucket.url), no_dist=True)
    assert state["weights"].equal(torch.arange(6.0))


@pytest.mark.slow
def test_listing_a_thousand_checkpoints_takes_as_many_calls_as_listing_one(tmp_path, bucket, monkeypatch):
    put_rclone_first(tmp_path / "counting", monkeypatch, f'echo >>"{tmp_path}/calls"; exec "$real" "$@"')

    def calls_to_list(count):
        train(tmp_path / "run", None, count, count=1)
        bucket.rclone(
            "copy", "--transfers", 16, "--no-check-dest", tmp_path / "run", f":s3:{bucket.name}/gpt"
        )
        (tmp_path / "calls").write_text("")
        assert len(ckpt_json("list", bucket.url)) == count
        return len((tmp_path / "calls").read_text())

    assert calls_to_list(1) == calls_to_list(1000) == 3


@pytest.mark.slow
def test_ctrl_c_ends_the_wait_for_a_mirror(tmp_path, bucket):
    def interrupt_soon(step):
        bucket.link.is_down = True
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 1)

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "run", bucket.url, 1, at_step=interrupt_soon)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    assert steps_in(tmp_path / "run") == [1]
