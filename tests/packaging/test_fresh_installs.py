import json
import shutil
import subprocess
from pathlib import Path

import pytest

from foredraft import Engine, building, package
from tests.packaging.installs import ROOT, run
from tests.support.engines import write_config

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


@pytest.mark.hub
@pytest.mark.parametrize("route", ["from_wheel", "from_git"])
def test_the_main_job_runs_outside_the_checkout(installs, tmp_path, route):
    python = getattr(installs, route)()
    config = shutil.copy(ROOT / "truss_configs/smollm2-360m-draft/config.yaml", tmp_path)
    question = ["What is the capital of France?", "--temperature", 0, "--max-tokens", 16]
    answer, summary = run(python.with_name("foredraft"), "run", config, *question, cwd=tmp_path)
    assert "Paris" in answer
    assert "tokens per step" in summary
    size = sum(path.stat().st_size for path in python.parents[1].glob("lib/**/*") if path.is_file())
    print(f"{route}: {size / 1e6:.0f} MB")
    assert size < 250e6


def test_two_installs_write_the_same_package(installs, tmp_path):
    config, records = write_config(tmp_path), []
    for index, python in enumerate((installs.from_wheel(), installs.from_git())):
        run(
            python.with_name("foredraft"),
            "package",
            config,
            "--target",
            "docker",
            "-o",
            tmp_path / str(index),
        )
        records.append((tmp_path / str(index) / ".foredraft-package.json").read_text())
    assert records[0] == records[1]


def test_ray_serves_with_two_replicas_and_outlives_one(installs, tmp_path):
    isolated = ["unshare", "--map-root-user", "--net"]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("Ray runs only in a network namespace of its own, which cannot be made here")
    config = write_config(tmp_path, "draft", resources={"cpu": "1"})
    with Engine.load(building.build(config)) as engine:
        expected = engine.chat("Hello", max_tokens=8, temperature=0).text
    folder = package(config, "ray", tmp_path / "package", min_replicas=2)
    python = installs.from_package(folder / "install/install.sh")
    run(python, "-m", "pip", "install", "openai")

    trial = [python, "-I", Path(__file__).with_name("ray_trial.py"), folder / "serve.yaml"]
    said, _ = run(*isolated, "bash", folder / "app/start.sh", "exec", *trial, python=python, cwd=tmp_path)
    seen = json.loads(next(line for line in said.splitlines() if line.startswith('{"before"')))
    assert seen["before"] == seen["after"] == [expected] * 12
    assert "".join(seen["chunks"]) == expected
    assert seen["replicas"] == 2
