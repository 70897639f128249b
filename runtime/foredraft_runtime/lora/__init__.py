"""LoRA adapters: their files, and the cache that the `cpu` and `torch` back ends share."""
