# SmolLM2 1.7B on a CPU, with the 135M model drafting for it.
model_name: smollm2-1.7b-draft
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
      repo: HuggingFaceTB/SmolLM2-1.7B-Instruct
    quantization_type: weights_int8
    max_seq_len: 8192
    max_batch_size: 16
    speculator:
      speculative_decoding_mode: DRAFT_TOKENS_EXTERNAL
      num_draft_tokens: 32  # a ceiling: each step drafts only as deep as pays
      checkpoint_repository:
        source: HF
        repo: HuggingFaceTB/SmolLM2-135M-Instruct
