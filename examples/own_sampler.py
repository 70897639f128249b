"""A sampler of your own: top-n-sigma, which keeps the tokens within n standard deviations of the best.

python examples/own_sampler.py CONFIG
"""

import sys

import numpy as np

from foredraft import Engine, History, SpeculativeSampler, build


class TopSigma(SpeculativeSampler):
    # It keeps no state, so a draft model may shape its guesses with it too.
    supports_exact_optimistic_promotion = True

    def __init__(self, n: float) -> None:
        self.n = n

    def process_logits(self, logits: np.ndarray, history: History) -> np.ndarray:
        spread = logits[np.isfinite(logits)].std()
        logits[logits < logits.max() - self.n * spread] = -np.inf
        return logits


def main(config: str) -> None:
    question = "Name three uses for a brick."
    options = {"sampler": TopSigma(1.0), "temperature": 1.5, "seed": 7, "max_tokens": 48}
    with Engine.load(build(config)) as engine:
        fast = engine.chat(question, **options)
        plain = engine.chat(question, speculate=False, **options)
    print(fast.text)
    print("same as plain decoding:", fast.token_ids == plain.token_ids)


if __name__ == "__main__":
    main(sys.argv[1])
