"""Builds a config, streams one answer, and says what speculation contributed.

python examples/stream_an_answer.py CONFIG
"""

import sys

from foredraft import Engine, build


def main(config: str) -> None:
    messages = [{"role": "user", "content": "Add type hints: def add(a, b): return a + b"}]
    with Engine.load(build(config)) as engine, engine.stream(messages, max_tokens=64) as stream:
        for chunk in stream:
            print(chunk.text, end="", flush=True)
        usage = stream.result().usage
    print(f"\n{usage.tokens_per_step:.2f} tokens per step, {usage.accepted_tokens} draft tokens accepted")


if __name__ == "__main__":
    main(sys.argv[1])
