"""Config files for tests of reading, checking and migrating."""

import copy

import yaml

from foredraft.checks import check_config

LLAMA_8B = {"source": "HF", "repo": "meta-llama/Llama-3.1-8B-Instruct"}
LLAMA_1B = {"source": "HF", "repo": "meta-llama/Llama-3.2-1B-Instruct"}
LOOKAHEAD = {
    "speculative_decoding_mode": "LOOKAHEAD_DECODING",
    "lookahead_windows_size": 3,
    "lookahead_ngram_size": 8,
    "lookahead_verification_set_size": 3,
}
DRAFT = {"num_draft_tokens": 4, "checkpoint_repository": LLAMA_1B}

V1 = {
    "model_name": "example",
    "resources": {"accelerator": "H100"},
    "trt_llm": {"build": {"checkpoint_repository": LLAMA_8B, "max_seq_len": 8192, "max_batch_size": 32}},
}
V2 = {
    **V1,
    "trt_llm": {
        "inference_stack": "v2",
        "build": {"checkpoint_repository": LLAMA_8B},
        "runtime": {"max_seq_len": 8192},
    },
}
TEXT = yaml.safe_dump(V1, sort_keys=False)

_SHORT = {
    "build": "trt_llm.build",
    "runtime": "trt_llm.runtime",
    "speculator": "trt_llm.build.speculator",
    "patch": "trt_llm.runtime.patch_kwargs",
    "ours": "model_metadata.foredraft",
}


def changed(changes, base=V1):
    """`base` with each dotted path set. A path may start with one of the short names above."""
    data = copy.deepcopy(base)
    for path, value in changes.items():
        first, *rest = path.split(".")
        *parents, last = [*_SHORT.get(first, first.lstrip("/")).split("."), *rest]
        section = data
        for key in parents:
            section = section.setdefault(key, {})
        section[last] = copy.deepcopy(value)
    return data


def save(folder, content):
    path = folder / "config.yaml"
    content = yaml.safe_dump(content, sort_keys=False) if isinstance(content, dict) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def problems(path, **options):
    """Errors and warnings, without notes."""
    return [found for found in check_config(path, offline=True, **options) if found.severity != "note"]
