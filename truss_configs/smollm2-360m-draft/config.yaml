# The smallest pair, for a first run: a download of 1 GB.
model_name: smollm2-360m-draft
model_metadata:
  tags: [openai-compatible]
  foredraft:
    backend: cpu
resources:
  cpu: "4"
  memory: 8Gi
trt_llm:
  build:
    base_model: decoder
    checkpoint_repository:
      source: HF
      repo: HuggingFaceTB/SmolLM2-360M-Instruct
    quantization_type: weights_int8
    max_seq_len: 8192
    max_batch_size: 16
    speculator:
      speculative_decoding_mode: DRAFT_TOKENS_EXTERNAL
      num_draft_tokens: 16  # a ceiling: each step drafts only as deep as pays
      checkpoint_repository:
        source: HF
        repo: HuggingFaceTB/SmolLM2-135M-Instruct
