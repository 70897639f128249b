import math

import numpy as np
import pytest

from foredraft_runtime.sampling.mirostat import MirostatV2Sampler
from foredraft_runtime.sampling.noise import Noise
from foredraft_runtime.sampling.truncation import ranked_ids, truncate
from tests.sampling.helpers import CONTEXT, feed, ids, sampler_for, sized_context


def random_options(rng):
    offered = {
        "temperature": rng.uniform(0.3, 2),
        "top_k": int(rng.choice([1, 5, 40, 300, 10**6])),
        "top_p": rng.choice([0.01, 0.5, 0.9, 0.99]),
        "min_p": rng.choice([0.001, 0.05, 0.5]),
        "repetition_penalty": rng.uniform(0.7, 2),
        "logit_bias": {int(token): rng.uniform(-5, 5) for token in rng.integers(1, 8, 3)},
        "min_tokens": int(rng.integers(1, 40)),
        "no_repeat_ngram_size": int(rng.integers(1, 4)),
    }
    return {name: value for name, value in offered.items() if rng.random() < 0.5}


def test_processing_agrees_with_transformers():
    torch = pytest.importorskip("torch")
    hf = pytest.importorskip("transformers.generation.logits_process")
    makers = {
        "logit_bias": lambda bias: hf.SequenceBiasLogitsProcessor({(i,): v for i, v in bias.items()}),
        "repetition_penalty": hf.RepetitionPenaltyLogitsProcessor,
        "no_repeat_ngram_size": hf.NoRepeatNGramLogitsProcessor,
        "min_tokens": lambda count: hf.MinNewTokensLengthLogitsProcessor(5, count, [2]),
        "temperature": hf.TemperatureLogitsWarper,
        "top_k": hf.TopKLogitsWarper,
        "top_p": hf.TopPLogitsWarper,
        "min_p": hf.MinPLogitsWarper,
    }
    rng = np.random.default_rng(0)
    for _ in range(200):
        width = int(rng.choice([50, 6000]))
        options = random_options(rng)
        prompt, output = rng.integers(0, 20, 5).tolist(), rng.integers(3, 8, rng.integers(1, 30)).tolist()
        row = (rng.standard_normal(width) * rng.choice([1, 4])).astype(np.float32)
        ours = feed(sampler_for(sized_context(width, [2]), prompt, **options), output).process(row)

        scores = torch.tensor(row[None], dtype=torch.float64)
        for name, make in makers.items():
            if name in options:
                # Our n-gram blocking looks at the output alone.
                seen = output if name == "no_repeat_ngram_size" else prompt + output
                scores = make(options[name])(torch.tensor([seen]), scores)
        np.testing.assert_allclose(ours, scores[0].numpy(), rtol=1e-5, atol=1e-5, err_msg=str(options))


@pytest.mark.pinned
@pytest.mark.parametrize("seed", range(12))
def test_the_cuts_equal_a_full_sort_even_with_ties_and_masks(seed):
    rng = np.random.default_rng(seed)
    row = (rng.standard_normal(20_011) * rng.choice([0.2, 3, 40])).round(1).astype(np.float32)
    row[rng.random(len(row)) < rng.choice([0, 0.5, 0.999])] = -np.inf
    ordered = np.sort(row)[::-1]
    sums = np.exp(ordered.astype(np.float64) - ordered[0]).cumsum()
    for k in (1, 40, 256, 5000):
        np.testing.assert_array_equal(truncate(row, k, 1, 0), np.where(row >= ordered[k - 1], row, -np.inf))
        best = np.argsort(-row, kind="stable")[:k]
        np.testing.assert_array_equal(ranked_ids(row, k), best[np.isfinite(row[best])])
    for p in (0, 0.3, 0.9, 0.999):
        floor = ordered[np.searchsorted(sums, p * sums[-1])]
        np.testing.assert_array_equal(truncate(row, 0, p, 0), np.where(row >= floor, row, -np.inf))


@pytest.mark.pinned
def test_screening_never_changes_a_draw():
    rng = np.random.default_rng(0)
    num_from_tail = 0
    for index in range(150):
        row = rng.standard_normal(20_011).astype(np.float32)
        row[rng.integers(len(row))] = rng.choice([0, 10, 14])
        row[::3] = -np.inf
        noise = Noise.for_sequence(index, 0)
        winner = np.argmax(row + noise.gumbel(np.arange(len(row))))
        assert noise.draw(row) == winner
        num_from_tail += row[winner] < row.max() - 7
    assert num_from_tail > 10


def test_presence_counts_once_and_frequency_each_time_in_the_output_only():
    sampler = sampler_for(sized_context(4), [3], presence_penalty=0.5, frequency_penalty=0.25)
    assert feed(sampler, [0, 0, 0, 1]).process(np.zeros(4, np.float32)).tolist() == [-1.25, -0.75, 0, 0]


@pytest.mark.parametrize(
    ("output", "size", "exceptions", "blocked"),
    [
        ("abcab", 3, [], "c"),
        ("abcab", 3, ["c"], ""),
        ("abcab", 3, ["a"], ""),
        ("ab.a.a", 2, ["."], "b"),
        ("ab.", 1, ["."], "ab"),
        ("ab", 4, [], ""),
    ],
)
def test_ngram_blocking_and_its_exceptions(output, size, exceptions, blocked):
    sampler = sampler_for(CONTEXT, ids("abd"), no_repeat_ngram_size=size, ngram_exceptions=exceptions)
    processed = feed(sampler, ids(output)).process(np.zeros(259, np.float32))
    assert np.flatnonzero(np.isinf(processed)).tolist() == ids(blocked)


def test_bans_hold_back_the_unknown_token_and_every_end_token():
    row = np.zeros(259, np.float32)
    row[[0, 2, 7, 9]] = [4, 3, 2, 1]
    sampler = sampler_for(temperature=0, ban_unk_token=True, min_tokens=2, stop_token_ids=[7])
    tokens = [sampler.draw(row) for _ in range(3)]
    assert [(token.id, token.is_end) for token in tokens] == [(9, False), (9, False), (2, True)]
    assert sampler.is_finished


@pytest.mark.parametrize("temperature", [0, 1e-30, 1, 100])
def test_padding_is_never_emitted_or_scored(temperature):
    row = np.array([0, 1, 50, 50], np.float32)
    sampler = sampler_for(sized_context(2), temperature=temperature, logprobs=4, seed=0)
    for token in [sampler.draw(row) for _ in range(20)]:
        assert [index for index, _ in token.top_logprobs] == [1, 0]
        assert token.logprob == pytest.approx(token.id - math.log(1 + math.e))
    assert row.tolist() == [0, 1, 50, 50]


def test_mirostat_takes_one_step_as_published():
    sampler = MirostatV2Sampler(tau=1.25, eta=0.5)
    processed = sampler.process_logits(np.log(np.float32([0.5, 0.25, 0.125, 0.125])), None)
    assert np.isfinite(processed).tolist() == [True, True, False, False]
    sampler.commit_token(1, processed)
    assert sampler.mu == pytest.approx(2.5 - 0.5 * (math.log2(3) - 1.25))


@pytest.mark.parametrize("tau", [2, 5])
def test_mirostat_holds_the_surprise_at_its_target(tau):
    row = -1.1 * np.log(np.arange(1, 2001, dtype=np.float32))
    sampler = sampler_for(sized_context(2000), mirostat_tau=tau, seed=0)
    surprises = []
    for _ in range(600):
        weights = np.exp(sampler.process(row))
        surprises.append(-math.log2(weights[sampler.draw(row).id] / weights.sum()))
    assert np.mean(surprises[100:]) == pytest.approx(tau, abs=0.1)
