"""The report in a real browser, TensorBoard, completion in real shells, and the man page."""

import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from support import DEVICE, ckpt_json, run_ckpt

import ckpt

HOSTILE = "</title></svg><img src=x onerror=\"document.title='run'\"><script>1</script>&amp;\x1b[2J"


def output_of(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


def train(directory, steps, loss_at=lambda step: 3 - step / 1000, metrics=None, **options):
    with ckpt.Manager(
        directory, every=20, keep_last=2, major_every=200, readings_every=10, **options
    ) as manager:
        at = manager.resume()
        while at.step < steps:
            at.advance()
            manager.after_step(at, loss=torch.tensor(loss_at(at.step), device=DEVICE), **(metrics or {}))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.classes, self.text = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.classes.append(dict(attributes).get("class"))

    def handle_data(self, data):
        self.text.append(data)


def test_a_browser_shows_the_run_and_takes_users_text_as_text(tmp_path):
    run = tmp_path / HOSTILE.replace("/", "")
    train(run, 150, lambda step: 3 if step < 90 else float("nan") if step > 130 else 40, {HOSTILE: 1})
    assert "at step 90" in ckpt.Store(run).rollback_before_spike().reason
    train(run, 210)
    ckpt.Store(run).record("latest", **{HOSTILE: 2})
    run_ckpt("report", run, "-o", tmp_path / "run.html")
    assert "\x1b" not in run_ckpt("log", run, "--steps").stdout

    browser = next(filter(shutil.which, ("chromium", "chromium-browser", "google-chrome")), "chromium")
    flags = (
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={tmp_path}/profile",
    )
    page = Page(output_of(browser, *flags, "--dump-dom", (tmp_path / "run.html").as_uri()))
    assert not page.tags & {"img", "script", "link", "iframe"}
    assert HOSTILE.replace("\x1b", "\\x1b") in page.text
    assert {
        "mark spike",
        "mark restart",
        "mark major kept",
        "mark minor pruned",
        "mark minor abandoned",
        "curve abandoned",
    } <= set(page.classes)
    assert page.text[page.text.index("Resumes from step") + 1] == "210"
    assert re.fullmatch(r"[\d.]+ s, [\d.]+%", page.text[page.text.index("Lost to saving") + 1])


def test_a_report_takes_single_saves_and_events_of_any_shape(tmp_path):
    ckpt.save(tmp_path, {"step": 1}, step=1, loss=2)
    values = [None, "NaN", "text", -1e308, 1e308, 0, [], {}, [[{"index": {}}]], {"a": []}, 5e-324]
    with (tmp_path / "events.jsonl").open("a") as file:
        for name in ("step", "readings", "resumed", "saved", "spike", "rolled back"):
            for value in values:
                fields = dict.fromkeys(
                    ("time", "id", "loss", "metrics", "gpus", "memory_used", "run_seconds"), value
                )
                print(
                    json.dumps({"event": name, "step": value} | fields),
                    json.dumps({"event": name, "step": 3} | fields),
                    sep="\n",
                    file=file,
                )
        print("[" * 100_000, "7", '{"event":"torn', sep="\n", end="", file=file)
    assert ckpt_json("report", tmp_path, "-o", tmp_path / "new/run.html")["bytes"] > 0
    assert not re.search(r'd="[^"]*(nan|inf)', (tmp_path / "new/run.html").read_text())
    assert "loss" in run_ckpt("log", tmp_path, "--steps").stdout
    assert (
        "does not end in .html"
        in run_ckpt("report", tmp_path, "-o", tmp_path / "state.json", expect=2).stderr
    )


def test_log_follows_a_run(tmp_path):
    train(tmp_path, 20)
    with subprocess.Popen(
        ["ckpt", "log", tmp_path, "--follow", "--last", "1"], stdout=subprocess.PIPE, text=True
    ) as log:
        try:
            assert "finished" in log.stdout.readline()
            assert re.fullmatch(r"loss 2.999 █[▁-█]{18}▁ 2.98  steps 1 to 20\n", log.stdout.readline())
            train(tmp_path, 40)
            assert "resumed" in log.stdout.readline()
            assert any(it.endswith("steps 1 to 40\n") for it in log.stdout)
        finally:
            log.kill()


def test_tensorboard_gets_steps_and_readings(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(tmp_path / "run", 10)
    train(tmp_path / "run", 30, metrics={"grad_norm": 0.5}, tensorboard=tmp_path / "board")
    board = events.EventAccumulator(str(tmp_path / "board")).Reload()
    assert [it.step for it in board.Scalars("loss")] == list(range(11, 31))
    assert board.Scalars("grad_norm")[0].value == 0.5
    assert board.Scalars("host/memory_used")[0].value > 0


@pytest.mark.parametrize(
    "line", ["rollb:rollback", "rollback runs --bef:--before-spike", "prune --keep-sp:--keep-spikes"]
)
def test_shells_complete_commands_and_flags(line):
    typed, expected = line.split(":")
    ask = f'COMP_WORDS=(ckpt {typed}); COMP_CWORD={len(typed.split())}; _ckpt; echo "$COMPREPLY"'
    assert output_of("bash", "-c", f'eval "$(ckpt completion bash)"; {ask}').split() == [expected]
    assert (
        output_of("fish", "-c", f"ckpt completion fish | source; complete -C 'ckpt {typed}'").split()[0]
        == expected
    )
    setup = 'autoload -U compinit; compinit -u -D; eval "$(ckpt completion zsh)"; echo $_comps[ckpt]'
    assert "_ckpt" in output_of("zsh", "-fc", setup)


def test_the_man_page_has_every_command_and_flag(tmp_path):
    (tmp_path / "ckpt.1").write_text(run_ckpt("--man").stdout)
    text = output_of("groff", "-man", "-Tascii", "-P-cbou", "-rLL=200n", tmp_path / "ckpt.1")
    for command in re.findall(r"^  ([a-z]+) ", run_ckpt("--help").stdout, re.M):
        for flag in set(re.findall(r"--[a-z-]+", run_ckpt(command, "--help").stdout)) - {"--help"}:
            assert flag in text and f"\n   {command} " in text
