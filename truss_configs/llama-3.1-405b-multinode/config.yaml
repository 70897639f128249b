# Llama 3.1 405B, unquantized, on two nodes of eight H100s. The model is gated.
# Deploy with `foredraft package --target kubernetes`.
model_name: llama-3.1-405b-multinode
model_metadata:
  tags: [openai-compatible]
resources:
  accelerator: H100:8
  node_count: 2
secrets:
  hf_access_token: null
trt_llm:
  inference_stack: v2
  build:
    checkpoint_repository:
      source: HF
      repo: meta-llama/Llama-3.1-405B-Instruct
  runtime:
    max_seq_len: 32768
    max_batch_size: 32
    tensor_parallel_size: 8
    patch_kwargs:
      pipeline_parallel_size: 2
