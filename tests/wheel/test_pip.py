"""Installs libckpt with pip into virtual environments outside the checkout, and trains from each."""

import os
import re
import shutil
import subprocess
import zipfile

import pytest
from manual import APT_GET, BUILDS, ROOT, commands_in, commands_like, snippets
from support import EXAMPLE

import ckpt

pytestmark = [pytest.mark.slow, pytest.mark.installs]

INSTALL_WHEEL = "pip install dist/*abi3*.whl"
ON_EVERY_SYSTEM = {"libc", "libdl", "libgcc_s", "libm", "libpthread", "librt", "libstdc++", "libz"}

# Each side throws and catches a C++ exception after both are loaded. It prints every mapped file.
BOTH_IMPORTED = """
import {first}, {second}
ckpt.save("{first}_first", {{"weight": torch.ones(3)}}, step=1)
try:
    ckpt.Store("{first}_first").find("7")
except ckpt.Error:
    try:
        torch.ones(2) @ torch.ones(3)
    except RuntimeError:
        print(open("/proc/self/maps").read())
"""


class User:
    """A shell in a folder of its own, with a new virtual environment and nothing of ./dev's."""

    def __init__(self, folder, python):
        self.folder = folder
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if str(ROOT) not in value and not re.match("PYTHON|CMAKE_|CCACHE_|CONDA_PREFIX|LD_|CXX", name)
        } | {"PATH": f"{folder}/venv/bin:/usr/bin:/bin", "PYTHONNOUSERSITE": "1"}
        self.run(f"{python} -m venv --system-site-packages venv")

    def run(self, command, **environment):
        outcome = subprocess.run(
            ["bash", "-c", command],
            cwd=self.folder,
            env=self.environment | environment,
            capture_output=True,
            text=True,
            timeout=1200,
            check=False,
        )
        assert outcome.returncode == 0, outcome.stdout + outcome.stderr
        return outcome.stdout

    def run_python(self, code):
        (self.folder / "script.py").write_text(code)
        return self.run("python script.py")


def create_environment(prefix, specification):
    script = 'root=$1 && source "$root/tools/conda.sh" && create_environment "$2" "$3"'
    command = ["bash", "-ec", script, "-", ROOT, specification, prefix]
    subprocess.run(command, env=os.environ | {"MAMBA_COMPILE_PYC": "false"}, check=True)
    return prefix


def create_environment_of(prefix, packages):
    specification = prefix.with_suffix(".yml")
    lines = ["channels: [conda-forge, nodefaults]", "dependencies:", *(f"  - {it}" for it in packages)]
    specification.write_text("\n".join(lines) + "\n")
    return create_environment(prefix, specification)


@pytest.fixture(scope="module")
def python_with_torch(tmp_path_factory):
    prefix = create_environment(tmp_path_factory.mktemp("pytorch"), ROOT / "tests/wheel/pytorch.yml")
    yield prefix / "bin/python"
    shutil.rmtree(prefix)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([ROOT / "dev", "wheel", folder], check=True)
    return folder


def check_training(user):
    """A trainer that stops and is resumed under ckpt run must end with the weights of an unbroken one."""
    shutil.copy(EXAMPLE, user.folder / "train.py")
    (user.folder / "text").write_bytes(EXAMPLE.read_bytes().ljust(64 * 161)[: 64 * 161])  # 10 steps an epoch
    train = "python train.py --data text --every 5 --device cpu --precision float32"
    unbroken = user.run(f"{train} --dir unbroken --epochs 2").splitlines()
    assert user.run(f"{train} --dir run --epochs 1").splitlines() == unbroken[:10]
    assert user.run(f"ckpt run run -- {train} --dir run --epochs 2").splitlines() == unbroken[10:]
    user.run("ckpt diff run unbroken")
    assert re.search(r"^step-00000020 .* ok", user.run("ckpt list run"), re.M)

    assert ckpt.__version__ in user.run("ckpt --version")
    for first, second in (("ckpt", "torch"), ("torch", "ckpt")):
        mapped = user.run_python(BOTH_IMPORTED.format(first=first, second=second))
        assert re.search(rf"{user.folder}/venv/.*/ckpt/_core", mapped)
        assert str(ROOT) not in mapped


def test_the_manual_has_no_other_pip_line_than_those_tested_here():
    commands = {it for code in snippets("sh", where=BUILDS.search) for it in commands_in(*code.values)}
    # For git+URL, pip clones the repository and then does what it does for a folder.
    assert {it for it in commands if it.startswith("pip ")} == {INSTALL_WHEEL, "pip install ."}


def test_the_wheel_trains_and_resumes(tmp_path, dist, python_with_torch):
    user = User(tmp_path, python_with_torch)
    (tmp_path / "dist").symlink_to(dist)
    user.run(INSTALL_WHEEL)
    check_training(user)

    package = "venv/lib/*/site-packages/ckpt"
    libraries = re.findall(r"(\S+) => (\S+)", user.run(f"ldd {package}/_core*.so {package}/_bin/ckpt"))
    of_the_system = {name.split(".so")[0] for name, path in libraries if str(tmp_path) not in path}
    assert {"libc"} <= of_the_system <= ON_EVERY_SYSTEM
    exported = user.run(f"{shutil.which('nm')} --dynamic --defined-only {package}/_core*.so")
    assert exported.split()[2::3] == ["PyInit__core"]


def test_python_3_11_has_a_wheel_too(tmp_path, dist):
    base = create_environment_of(tmp_path / "base", ["python=3.11"])
    user = User(tmp_path, base / "bin/python")
    user.run(f"pip install --no-compile {dist}/*cp311*.whl")
    code = "import ckpt; ckpt.save('run', {'count': 1}, step=1); print(ckpt.load('run'))"
    assert user.run_python(code) == "{'count': 1}\n"
    assert "1 checkpoint whole" in user.run("ckpt verify run")

    # The command also finds its program where Python does not look, and with cron's empty environment.
    user.run("pip uninstall --yes libckpt")
    for flag in ("target", "prefix"):
        user.run(f"pip install --no-compile --no-deps --{flag} {flag} {dist}/*cp311*.whl")
        assert "1 checkpoint whole" in user.run(f"env -i {flag}/bin/ckpt verify run")


@pytest.mark.parametrize("tags", ["cp311-cp311", "cp312-abi3"])
def test_a_wheel_has_its_types_and_licences(dist, tags):
    (path,) = dist.glob(f"libckpt-{ckpt.__version__}-{tags}-manylinux_2_28_*.whl")
    with zipfile.ZipFile(path) as wheel:
        names = wheel.namelist()
    licences = f"libckpt-{ckpt.__version__}.dist-info/licenses"
    wanted = {"ckpt/py.typed", "ckpt/_core.pyi", f"{licences}/LICENSE", f"{licences}/bundled/zstd/LICENSE"}
    assert wanted <= set(names)
    # A further library would need its licence in tools/release/copy_licenses.py.
    bundled = re.findall(r"^libckpt\.libs/(\w+)", "\n".join(names), re.M)
    assert sorted(bundled) == ["libboost_filesystem", "libzstd"]


def has_debian_packages():
    packages = {it for (line,) in commands_like(APT_GET) if "python3-dev" in line for it in line.split()}
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}\n", *packages]
    if not shutil.which(query[0]):
        return False
    outcome = subprocess.run(query, capture_output=True, text=True, check=False)
    return outcome.returncode == 0 and set(outcome.stdout.split()) == {"installed"}


def test_a_git_url_builds_trains_and_resumes(tmp_path, python_with_torch):
    """This builds with the packages of the manual's apt-get line, or else with those of its conda line."""
    user = User(tmp_path, python_with_torch)
    # A new repository has the changes that are not committed yet too.
    shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "dist", "runs"))
    user.run(
        "cd source && git init --quiet && git add . && "
        "git -c user.name=test -c user.email=test@example.invalid commit --quiet --message source"
    )
    path = user.environment["PATH"]
    if not has_debian_packages():
        line = re.search(r"conda install -c conda-forge (gxx .*)", (ROOT / "docs/installing.md").read_text())
        tools = create_environment_of(tmp_path / "tools", line[1].split())
        path = f"{tools}/bin:{path}"
    # The build takes half as long without optimisation.
    quick = "-DCMAKE_CXX_FLAGS_RELEASE=-O0"
    user.run(f"venv/bin/pip install git+file://{tmp_path}/source", PATH=path, CMAKE_ARGS=quick)
    shutil.rmtree(tmp_path / "source")
    check_training(user)
