"""An adapter that would not give PEFT's outputs stops the build, with its name and the reason."""

import numpy as np
import pytest

from foredraft import Engine, ForedraftError
from tests.lora.adapters import build_with, write_adapter
from tests.support.tiny import write_checkpoint

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def ones(*shape):
    return np.ones(shape, np.float32)


def pair(module):
    return {f"{module}.lora_A.weight": ones(4, 64), f"{module}.lora_B.weight": ones(64, 4)}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("target"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "uses `use_dora`"),
        ({"peft_type": "IA3"}, "is of type `IA3`"),
        ({"init_lora_weights": "pissa_niter_4"}, "was initialized with `pissa_niter_4`"),
        ({"lora_alpha": "big"}, "is damaged"),
        ({"rank": 65}, "has rank 65, above `lora_configuration.max_lora_rank`"),
        ({"modules": ()}, "is damaged: it adapts no module"),
        ({"tensors": {"base_model.model.lm_head.weight": ones(259, 64)}}, "holds `base_model.model.lm_head"),
        ({"tensors": {"lm_head.base_layer.weight": ones(259, 64)}}, "replaces the weights of `lm_head`"),
        ({"tensors": {f"{QUERY}.lora_A.weight": ones(4, 48)}}, r"needs .* \(64, 48\), not \(64, 64\)"),
        ({"tensors": {f"{QUERY}.lora_A.weight": ones(3, 64)}}, "is damaged: .* ranks 3 and 4"),
        ({"tensors": {f"{QUERY}.lora_A.weight": ones(4, 64) * np.nan}}, "is damaged: .* not numbers"),
        ({"tensors": pair("model.layers.7.mlp.up_proj")}, "adapts `model.layers.7.mlp.up_proj`"),
        ({"tensors": pair("model.layers.0.mlp.experts.1.w1")}, "adapts the expert"),
    ],
)
def test_refused(options, message, target, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", target, **options)
    with pytest.raises(ForedraftError, match=f"the adapter `legal` {message}"):
        build_with(tmp_path, target, {"legal": adapter})
    assert not (tmp_path / "engine").exists()


def test_a_pickled_adapter(target, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", target)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(ForedraftError, match="pickle"):
        build_with(tmp_path, target, {"legal": adapter})


def test_the_configured_modules_bind(target, tmp_path):
    adapters = {"legal": write_adapter(tmp_path / "adapter", target, ("q_proj", "up_proj"))}

    def build(*modules):
        limits = {"lora_configuration": {"lora_target_modules": list(modules)}}
        return build_with(tmp_path, target, adapters, build=limits)

    with Engine.load(build("attn_q", "up_proj")) as engine:
        assert (engine.adapters, engine.manifest.notices) == (["legal"], [])
    with pytest.raises(ForedraftError, match=r"adapts `up_proj`, which .* leaves out"):
        build("attn_q")
