# A code model on one H100. Lookahead pays most where the answer repeats the prompt, as edits do.
model_name: qwen2.5-coder-7b-lookahead
model_metadata:
  tags: [openai-compatible]
  foredraft:
    # The checkpoint defaults to sampling with a penalty, and either one turns a GPU's lookahead off.
    sampling: {temperature: 0, repetition_penalty: 1}
resources:
  accelerator: H100
trt_llm:
  build:
    base_model: decoder
    checkpoint_repository:
      source: HF
      repo: Qwen/Qwen2.5-Coder-7B-Instruct
    quantization_type: fp8
    max_seq_len: 16384
    max_num_tokens: 16384  # on Baseten, lookahead takes no prompt longer than this
    max_batch_size: 32
    speculator:
      speculative_decoding_mode: LOOKAHEAD_DECODING
      lookahead_windows_size: 5
      lookahead_ngram_size: 5
      lookahead_verification_set_size: 5
  runtime:
    request_default_max_tokens: 2048
