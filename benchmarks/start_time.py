"""Time from `foredraft run` to its first token, for a built config and for its engine directory.

python -m benchmarks.start_time [CONFIG] [--runs N]
"""

import statistics
import subprocess
import sys
import time

import click

FOREDRAFT = [sys.executable, "-m", "foredraft"]


def seconds_to_first_byte(source: str) -> float:
    argv = [*FOREDRAFT, "run", source, "Say hello.", "--max-tokens", "2", "--temperature", "0"]
    start = time.perf_counter()
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout is not None
        first = process.stdout.read(1)
        elapsed = time.perf_counter() - start
        _, said = process.communicate()
    if process.returncode or not first:
        raise click.ClickException(said.decode())
    return elapsed


@click.command(help=__doc__)
@click.argument("config", default="truss_configs/smollm2-1.7b-draft/config.yaml")
@click.option("--runs", default=5, show_default=True)
def main(config: str, runs: int) -> None:
    built = subprocess.run([*FOREDRAFT, "build", config], stdout=subprocess.PIPE, text=True, check=True)
    sources = {"config": config, "engine directory": built.stdout.strip()}
    rounds = [{name: seconds_to_first_byte(source) for name, source in sources.items()} for _ in range(runs)]
    for name in sources:
        times = [one[name] for one in rounds]
        print(f"{name}: median {statistics.median(times):.2f} s, from {min(times):.2f} to {max(times):.2f}")


if __name__ == "__main__":
    main()
