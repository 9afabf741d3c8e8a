"""modserve as users install it: outside the checkout, and run from a folder with modules named like ours."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.programs import unavailable
from tests.server import Server, png

ROOT = Path(__file__).parents[1]
PIP = sys.executable, "-m", "pip"


def install(source, folder):
    """Install a built wheel in a new environment that borrows only the dependencies. Returns its bin."""
    venv.create(folder / "env")
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "env"}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run(
        [*PIP, "wheel", "-q", "--no-deps", "--no-build-isolation", "-w", folder, source], check=True
    )
    options = "install", "-q", "--no-deps", "--ignore-installed", *folder.glob("*.whl")
    subprocess.run([*PIP, "--python", folder / "env/bin/python", *options], check=True)
    return folder / "env/bin"


@pytest.fixture
def folder(tmp_path):
    for name in ("training.py", "service.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module was imported')")
    return tmp_path


def test_the_wheel_trains_serves_predicts_and_holds_the_console(folder, backbone_file):
    modserve = install(ROOT, folder) / "modserve"
    for seed in range(12):
        image = folder / "data" / ("odd" if seed % 2 else "even") / f"{seed}.png"
        image.parent.mkdir(parents=True, exist_ok=True)
        image.write_bytes(png(seed))
    server = Server(folder, backbone_file, "--workers", 1, admin_key=None, command=[modserve])

    def run(*arguments):
        return subprocess.check_output([modserve, *arguments], cwd=folder, env=server.env, text=True)

    run(
        "train",
        "data",
        "-o",
        "b.safetensors",
        "--backbone",
        backbone_file,
        "--image-size",
        "32",
        "--epochs",
        "1",
    )
    local = json.loads(
        run("predict", "b.safetensors", image, "--json", "--backbone", backbone_file, "--device", "cpu")
    )
    with server:
        run("push", "parity", "b.safetensors", "--url", server.url)  # finds the key by itself
        served = server.client.post("/v1/domains/parity/classify", content=image.read_bytes()).json()
        for file in (ROOT / "service/console/static").iterdir():
            route = "/" if file.name == "index.html" else f"/console/{file.name}"
            assert server.client.get(route).content == file.read_bytes()
    assert served["predictions"][0]["label"] == local["predictions"][0]["label"]
    assert served["predictions"][0]["score"] == pytest.approx(local["predictions"][0]["score"], abs=1e-4)


def test_a_git_url_installs_every_package_and_help_imports_nothing_heavy(folder):
    if not (ROOT / ".git").exists():
        unavailable("this is no git checkout")
    python = install(f"git+{ROOT.as_uri()}", folder) / "python"
    code = "import adapters_store, modserve, modulation, service, training; print(modulation.__file__)"
    assert subprocess.check_output([python, "-P", "-c", code], cwd=folder, text=True).startswith(str(folder))

    command = [python, "-X", "importtime", "-m", "modserve", "--help"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    assert "serve" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "fastapi", "pydantic", "httpx"}
