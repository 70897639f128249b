"""Starts each system of `benchmarks.peers` afresh, and times one pass over the prompts."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import httpx
import yaml

from foredraft import build
from foredraft.measuring.bench.client import ChatClient
from foredraft.measuring.bench.replies import Reply, Run

WARM_UP = [{"role": "user", "content": "Say hello."}]
QUANTIZATION = {"int8": "weights_int8", "bf16": "no_quant", "int4": "weights_int4"}
NGRAM = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m"
DRAFT = "--spec-draft-p-min 0.6 --spec-draft-n-max"
# Its defaults wait for a match of 24 tokens, which a short edit seldom has.
SHORT_MOD = "--spec-ngram-mod-n-match 6 --spec-ngram-mod-n-min 2 --spec-ngram-mod-n-max 12"


def peer_kinds(options, width):
    """For each peer's kinds of speculation: setting's name -> function from a job to its `Run`.

    The best length of a draft depends on the work and on what a row costs. A middling one comes first.
    """
    kinds = []
    if options.llama_server:
        mods = {"short mod": SHORT_MOD.split(), "mod": []}
        flags = [
            {"plain": []},
            {f"n-gram {count}": [*NGRAM.split(), count] for count in (7, 3, 15)},
            {name: ["--spec-type", "ngram-mod", *own] for name, own in mods.items()},
        ]
        if (options.gguf / "draft.gguf").exists():
            draft = ["--model-draft", options.gguf / "draft.gguf", *DRAFT.split()]
            both = [*draft, 7, "--spec-type", "ngram-mod,draft-simple"]
            flags.append({f"draft {n}": [*draft, n, "--spec-type", "draft-simple"] for n in (7, 2, 15)})
            flags.append({f"{name} and draft": both + own for name, own in mods.items()})
        kinds += [
            {f"llama.cpp {name}": partial(llama_cpp, options, width, own) for name, own in kind.items()}
            for kind in flags
        ]
    if options.openvino_python:
        model, small = str(options.openvino_models / width), str(options.openvino_models / "draft")
        for name, draft, counts in [("lookup", None, (7, 3, 15)), ("draft", small, (4, 2, 7))]:
            run = partial(openvino, options, model, draft)
            kinds.append({f"OpenVINO {name} {count}": partial(run, count) for count in counts})
        kinds.append({"OpenVINO plain": partial(openvino, options, model, None, 0)})
    return kinds


def foredraft(options, width, job):
    config = yaml.safe_load(options.config.read_text())
    config["trt_llm"]["build"]["quantization_type"] = QUANTIZATION[width]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.yaml")
        path.write_text(yaml.safe_dump(config))
        engine = build(path)
    return timed_server(
        [sys.executable, "-m", "foredraft", "serve", engine, "--set", f"num_threads={options.threads}"], job
    )


def llama_cpp(options, width, flags, job):
    command = [options.llama_server, "--model", options.gguf / f"{width}.gguf", "--threads", options.threads]
    command += ["--parallel", job["clients"], "--ctx-size", 2048 * job["clients"], "--host", "127.0.0.1"]
    return timed_server([*command, *flags], job)


def openvino(options, model, draft, draft_tokens, job):
    setting = {"model": model, "draft": draft, "draft_tokens": draft_tokens}
    job = job | setting | {"threads": options.threads, "warm_up": WARM_UP}
    worker = Path(__file__).with_name("peer_openvino.py")
    done = subprocess.run(
        [options.openvino_python, worker], input=json.dumps(job), capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    result = json.loads(done.stdout.splitlines()[-1])
    return Run([Reply("", **reply) for reply in result["replies"]], result["wall_s"])


def timed_server(command, job):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile("r") as log:
        process = subprocess.Popen([*map(str, command), "--port", str(port)], stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 300
            while not is_ready(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(Path(log.name).read_text()[-2000:])
                time.sleep(0.2)
            with ChatClient(url) as client:
                client.chat(WARM_UP, max_tokens=8, temperature=0)
                sampling = {"max_tokens": job["max_tokens"], "temperature": job["temperature"], "seed": 1}
                return client.run(job["prompts"], job["clients"], **sampling)
        finally:
            process.kill()
            process.wait()


def is_ready(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
