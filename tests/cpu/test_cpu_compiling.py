"""The kernels' build for other machines: Arm, and one without a compiler."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SOURCES = Path(__file__).resolve().parents[2] / "runtime" / "kernels"


def needs(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def run(*command, **variables):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@needs("cmake")
def test_without_a_compiler_the_build_succeeds_and_says_what_is_missing(tmp_path):
    output = run("cmake", "-S", SOURCES, "-B", tmp_path, CXX=str(tmp_path / "no-compiler"))
    assert "without the cpu back end" in " ".join(output.split())
    run("cmake", "--build", tmp_path)


@pytest.mark.slow
@needs("cmake", "aarch64-linux-gnu-g++", "qemu-aarch64")
def test_arm_kernels_under_emulation(tmp_path):
    target = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", "-DSELF_CHECK=ON"]
    run("cmake", "-S", SOURCES, "-B", tmp_path, *target, CXX="aarch64-linux-gnu-g++", LDFLAGS="-static")
    run("cmake", "--build", tmp_path, "--parallel", "2")
    with_dot_product = run("qemu-aarch64", "-cpu", "neoverse-n1", tmp_path / "self_check")
    assert with_dot_product.count("ok neon") == 8
    without = run("qemu-aarch64", "-cpu", "cortex-a72", tmp_path / "self_check")
    assert without.count("ok portable") == 8
    assert "neon" not in without
