import json
import os
import re
import subprocess
from pathlib import Path

from tests.programs import free_port, require, running, unavailable
from tests.training.drawings import draw_tinted

ROOT = Path(__file__).parents[1]


def test_the_readmes_commands_go_from_photos_to_a_canary_and_back(tmp_path):
    """They run as they are printed, but for the port, in a stand-in for a checkout and for a home."""
    require("curl", "install curl")
    if not (ROOT / ".venv/installed-runtime").exists():
        unavailable("there is no .venv: run scripts/setup")
    for name in ("scripts", ".venv", "pyproject.toml", "requirements.txt", "requirements-dev.txt"):
        (tmp_path / name).symlink_to(ROOT / name)
    for seed in range(20):
        label, colour = ("robin", "red") if seed % 2 else ("parrot", "green")
        folder = tmp_path / ("birds" if seed < 16 else "held-out") / label
        folder.mkdir(parents=True, exist_ok=True)
        draw_tinted(folder / f"{seed}.png", [colour], seed)
    draw_tinted(tmp_path / "robin.jpg", ["red"], 99)
    port = free_port()
    env = {name: value for name, value in os.environ.items() if not name.startswith("MODSERVE_")}
    env.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    env |= {"HOME": str(tmp_path), "MODSERVE_PORT": str(port), "MODSERVE_URL": f"http://127.0.0.1:{port}"}
    readme = (ROOT / "README.md").read_text().replace(":8000", f":{port}")
    (_, serve), *blocks, (_, test) = re.findall(r"```(sh|python)\n(.*?)```", readme, re.DOTALL)
    assert test.strip() in (ROOT / ".ci/run").read_text()

    def run(language, code):
        if language == "python":
            code = f"python - <<'END'\n{code}END"
        script = f"source .venv/bin/activate\n{code}"
        return subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=env, text=True)

    with running(["bash", "-c", serve], port=port, seconds=300, cwd=tmp_path, env=env):
        first, curl, python, _ = [run(*block) for block in blocks]
        history = run("sh", "modserve domains history birds --json").splitlines()

    assert "\nrobin.jpg,robin," in first
    assert len(json.loads(curl)["predictions"]) == 5
    assert python == "robin\n"
    assert "parrot" in (tmp_path / "birds.html").read_text()
    assert [json.loads(event)["action"] for event in history] == ["rollback", "traffic", "upload", "upload"]
