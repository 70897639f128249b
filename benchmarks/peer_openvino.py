"""Times OpenVINO GenAI for `benchmarks.peers`, in OpenVINO's own environment: JSON in, JSON out.

It is timed inside its process, so unlike the servers it pays nothing for HTTP.
"""

import json
import sys
import time

import openvino_genai as genai


def main():
    job = json.load(sys.stdin)
    properties = {"INFERENCE_NUM_THREADS": job["threads"]}
    config = genai.GenerationConfig(max_new_tokens=8, apply_chat_template=False)
    if job["draft"]:
        properties["draft_model"] = genai.draft_model(job["draft"], "CPU", **properties)
        config.num_assistant_tokens = job["draft_tokens"]
    elif job["draft_tokens"]:
        properties["prompt_lookup"] = True
        config.num_assistant_tokens, config.max_ngram_size = job["draft_tokens"], 3
    if job["temperature"]:
        config.do_sample, config.temperature, config.rng_seed = True, job["temperature"], 1
    pipeline = genai.LLMPipeline(job["model"], "CPU", **properties)
    tokenizer = pipeline.get_tokenizer()

    def generate(conversations):
        texts = [tokenizer.apply_chat_template(messages, True) for messages in conversations]
        started = time.perf_counter()
        metrics = pipeline.generate(texts, config).perf_metrics
        seconds, first = time.perf_counter() - started, metrics.get_ttft().mean / 1e3
        return {
            "num_tokens": metrics.get_num_generated_tokens(),
            "first_token_s": first,
            "decode_s": seconds - first,
        }

    generate([job["warm_up"]])
    config.max_new_tokens = job["max_tokens"]
    prompts, clients, started = job["prompts"], job["clients"], time.perf_counter()
    replies = [generate(prompts[start : start + clients]) for start in range(0, len(prompts), clients)]
    print(json.dumps({"replies": replies, "wall_s": time.perf_counter() - started}))


if __name__ == "__main__":
    main()
