"""The cost of a forward pass by the tokens in it, beside a plain read of the weights in the same run."""

import argparse
import re
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from foredraft.backends.cpu.build import build_model
from foredraft_runtime.backends.cpu import _kernels
from foredraft_runtime.backends.cpu.runner import CpuRunner
from foredraft_runtime.core.runner import BLOCK_SIZE, Segment

# A larger pass is a prompt's chunk, which needs the logits of its last row only.
MAX_DRAFT_ROWS = 64


def checkpoint_folder(model):
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))


def interleaved_ms(jobs, repeats):
    """The median time of each job, with the jobs taking turns, after one round to warm up."""
    times = {name: [] for name in jobs}
    for _ in range(repeats + 1):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append((time.perf_counter() - start) * 1e3)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def probe_ms_per_row(probe):
    output = subprocess.run([probe], capture_output=True, text=True, check=True).stdout
    return float(re.search(r"256 rows\s+([\d.]+) ms", output)[1]) / 256


def measure(folder, options):
    start = time.perf_counter()
    runner = CpuRunner(folder, options.threads)
    print(f"loaded {runner.weights.data.nbytes / 1e6:.0f} MB in {time.perf_counter() - start:.2f} s")
    print(f"{runner.instruction_set}, {runner.num_threads} threads, {options.context} tokens of context")
    token_ids = np.random.default_rng(0).integers(runner.vocab_size, size=options.context + max(options.rows))
    table = list(range(len(token_ids) // BLOCK_SIZE + 1))
    runner.allocate_cache(len(table))
    runner.run([Segment(token_ids[: options.context].tolist(), 0, table, num_logits=0)])

    jobs = {"read": partial(_kernels.read, runner.weights.data, runner.num_threads)}
    for rows in options.rows:
        new_ids = token_ids[options.context :][:rows].tolist()
        segment = Segment(new_ids, options.context, table, num_logits=rows if rows <= MAX_DRAFT_ROWS else 1)
        jobs[rows] = partial(runner.run, [segment])
    probed = []
    if options.probe:
        jobs["probe"] = lambda: probed.append(probe_ms_per_row(options.probe))
    times = interleaved_ms(jobs, options.repeats)
    ms_per_row = statistics.median(probed or [0])
    print(f"    read {times['read']:8.2f} ms")
    for rows in options.rows:
        floor = max(times["read"], rows * ms_per_row)
        print(f"{rows:3} rows {times[rows]:8.2f} ms  {times[rows] / floor:5.2f}x its floor of {floor:.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="repository or folder")
    parser.add_argument("--format", default="int8", choices=["bf16", "int8", "int4"])
    parser.add_argument("--packed", type=Path, help="a folder that holds `weights.bin`, in place of a build")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 4, 8, 16, 32, 256])
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument(
        "--probe",
        help="a program that prints `256 rows N ms`, such as bare_product.c; "
        "a floor is then the larger of the read and the rows' share of that time",
    )
    options = parser.parse_args()
    if options.packed:
        return measure(options.packed, options)
    checkpoint = checkpoint_folder(options.model)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        build_model(checkpoint, Path(folder), options.format)
        print(f"built {options.model} as {options.format} in {time.perf_counter() - start:.1f} s")
        return measure(Path(folder), options)


if __name__ == "__main__":
    main()
