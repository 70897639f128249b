"""Peak memory of `foredraft build` and `foredraft run`, against 1.3 x packed weights + KV in use + 400 MB."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from foredraft import Engine

MAX_TOKENS = 64


def peak_mb(*arguments, cache):
    command = [sys.executable, "-m", "foredraft", *map(str, arguments)]
    process = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, env=os.environ | {"FOREDRAFT_CACHE": cache}
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"`foredraft {arguments[0]}` failed")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def kv_bytes_per_token(config):
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return 2 * 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * head


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default="truss_configs/smollm2-1.7b-draft")
    parser.add_argument("--words", nargs="+", type=int, default=[400, 4000], help="lengths of the prompts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        folder = Path(cache, "engine")
        building = peak_mb("build", options.config, "-o", folder, cache=cache)
        weights = sum(file.stat().st_size for file in folder.glob("*/weights.bin")) / 1e6
        per_token = sum(
            kv_bytes_per_token(json.loads(file.read_text())) for file in folder.glob("*/config.json")
        )
        print(
            f"packed weights {weights:.0f} MB; building {building:.0f} MB, limit {1.3 * weights + 400:.0f} MB"
        )
        prompts = ["one two three four " * (count // 4) + "Go on." for count in options.words]
        # Every run comes first: a child's peak starts from its parent's, which loading the engine raises.
        peaks = [
            peak_mb("run", folder, prompt, "--max-tokens", MAX_TOKENS, cache=cache) for prompt in prompts
        ]
        with Engine.load(folder) as engine:
            lengths = [len(engine.encode([{"role": "user", "content": prompt}])) for prompt in prompts]
    for length, peak in zip(lengths, peaks, strict=True):
        kv = length * per_token / 1e6
        limit = 1.3 * weights + kv + 400
        print(f"{length} tokens, {kv:.0f} MB of KV: running {peak:.0f} MB, limit {limit:.0f} MB")


if __name__ == "__main__":
    main()
