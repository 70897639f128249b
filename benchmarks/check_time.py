"""Times `foredraft check --offline` on one config, beside `truss --version`, and on a folder of configs."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROGRAMS = Path(sys.executable).parent


def seconds(command):
    environment = {**os.environ, "TRUSS_NO_UPDATE_CHECK": "1"}
    # Both programs are timed with their bytecode cached.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    elapsed = time.perf_counter() - start
    if done.returncode and not done.stderr.startswith("checked "):
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=ROOT.parent / "shared" / "corpus")
    parser.add_argument("--config", type=Path, help="default: the corpus's first with a speculator")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    corpus = sorted(options.corpus.rglob("*.yaml"))
    if not corpus:
        parser.error(f"no configs under {options.corpus}; try `--corpus truss_configs`")
    config = options.config or next((path for path in corpus if "speculator" in path.read_text()), corpus[0])
    check = [PROGRAMS / "foredraft", "check", "--offline"]
    commands = {
        "truss --version": [PROGRAMS / "truss", "--version"],
        "check, one config": [*check, config],
        f"check, {len(corpus)} configs": [*check, *corpus],
    }
    rounds = [[seconds(command) for command in commands.values()] for _ in range(options.rounds + 1)][1:]
    for name, times in zip(commands, zip(*rounds, strict=True), strict=True):
        print(f"{name:22} {statistics.median(times):.3f} s  ({min(times):.3f} to {max(times):.3f})")
    print(f"one config / truss     {statistics.median(one / truss for truss, one, _ in rounds):.2f}")


if __name__ == "__main__":
    main()
