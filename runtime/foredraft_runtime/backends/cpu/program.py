"""A decoder as a list of native operations, described once at load."""

from __future__ import annotations

import numpy as np

from foredraft_runtime.backends.cpu._kernels import LOGITS, Model, Output
from foredraft_runtime.backends.cpu.architecture import Architecture
from foredraft_runtime.backends.cpu.weights import Weights


def describe(
    arch: Architecture, weights: Weights, isa: str, num_threads: int, is_8bit: bool
) -> tuple[Model, dict[str, int]]:
    """The model, and each product's number by name."""
    products: dict[str, int] = {}
    model = Model(
        isa,
        num_threads,
        vocab_size=arch.vocab_size,
        num_layers=arch.num_layers,
        num_heads=arch.num_heads,
        num_kv_heads=arch.num_kv_heads,
        head_size=arch.head_size,
        frequencies=np.array(arch.frequencies, np.float32),
        is_8bit=is_8bit,
    )
    hidden = model.add_buffer(arch.hidden_size)
    qkv = model.add_buffer((arch.num_heads + 2 * arch.num_kv_heads) * arch.head_size)
    attended = model.add_buffer(arch.num_heads * arch.head_size)
    gated = model.add_buffer(arch.intermediate_size)

    def product(name: str, source: int, target: int, output: Output, has_bias: bool = False) -> None:
        # Every product that reads the residual stream normalizes it first.
        has_norm = source == hidden
        scale = weights.vector(f"{name}.balance")
        products[name] = model.add_product(
            source,
            target,
            *weights.matrix(name),
            input_scale=scale * weights.vector(f"{name}.norm") if has_norm else scale,
            bias=weights.vector(f"{name}.bias") if has_bias else None,
            norm_epsilon=arch.norm_epsilon if has_norm else None,
            output=output,
        )

    embedding = "embedding" if weights.has_matrix("embedding") else "head"
    model.add_embed(hidden, *weights.matrix(embedding), weights.vector(f"{embedding}.balance"))
    for layer, window in enumerate(arch.windows):
        product(f"{layer}.qkv", hidden, qkv, Output.store, arch.has_qkv_bias)
        model.add_attention(
            qkv,
            attended,
            layer,
            window,
            query_norm=weights.vector(f"{layer}.q_norm") if arch.has_head_norms else None,
            key_norm=weights.vector(f"{layer}.k_norm") if arch.has_head_norms else None,
            norm_epsilon=arch.norm_epsilon,
        )
        if layer == arch.num_layers - 1:
            model.add_select([hidden, attended])
        product(f"{layer}.o", attended, hidden, Output.add, arch.has_output_bias)
        product(f"{layer}.gate_up", hidden, gated, Output.swiglu, arch.has_mlp_bias)
        product(f"{layer}.down", gated, hidden, Output.add, arch.has_mlp_bias)
    product("head", hidden, LOGITS, Output.store)
    return model, products
