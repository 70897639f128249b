"""The `resources` section."""

from __future__ import annotations

import math
import re
from typing import Literal, get_args

from pydantic import Field

from foredraft.config.trt_llm import Positive, Section

Accelerator = Literal[
    "B10",
    "T4",
    "L4",
    "A10G",
    "V100",
    "A100",
    "A100_40GB",
    "H100",
    "H200",
    "H100_40GB",
    "B200",
    "L40S",
    "RTX_PRO_6000",
    "B300",
    "GB300",
]
ACCELERATORS: tuple[str, ...] = get_args(Accelerator)

_NUMBER = r"([0-9]{1,20}(?:\.[0-9]*)?|\.[0-9]+)"
_MEMORY = rf"^{_NUMBER}(k|[MGTPE]|[KMGTPE]i)?$"


class Fabric(Section):
    """The network between nodes."""

    use_rdma: bool | None = Field(default=None, description="Use RDMA on any fabric that has it.")
    preferences: list[str] | None = Field(default=None, description="Acceptable fabrics, best first.")


class Resources(Section):
    """The machine that the model is deployed on."""

    cpu: str = Field(default="1", pattern=rf"^{_NUMBER}m?$", description="Cores, as in `4` or `500m`.")
    memory: str = Field(default="2Gi", pattern=_MEMORY, description="Host memory, as in `24Gi`.")
    accelerator: str | None = Field(
        default=None,
        pattern=rf"^({'|'.join(ACCELERATORS)})(:[1-9][0-9]{{0,3}})?$",
        description="The GPU and, after a colon, how many, as in `H100:2`.",
    )
    instance_type: str | None = Field(
        default=None, description="A Baseten instance, as in `L4:4x16`. It overrides the keys above."
    )
    node_count: Positive | None = Field(default=None, description="Machines in a multi-node deployment.")
    fabric: Fabric | None = Field(default=None, description="The network between them.")
    use_gpu: bool | None = Field(default=None, description="Has no effect: `accelerator` decides.")

    @property
    def gpu(self) -> str | None:
        """The accelerator's name, without a count."""
        return self._gpus()[0]

    @property
    def num_gpus(self) -> int:
        """GPUs on all nodes together; 0 without an accelerator."""
        return self._gpus()[1] * (self.node_count or 1)

    @property
    def memory_bytes(self) -> int:
        number, unit = re.findall(_MEMORY, self.memory)[0]
        power = "KMGTPE".index(unit[0].upper()) + 1 if unit else 0
        return math.ceil(float(number) * int((1024 if unit.endswith("i") else 1000) ** power))

    def _gpus(self) -> tuple[str | None, int]:
        # An instance is GPU:CORESxMEMORY, GPU:COUNTxCORESxMEMORY or GPU:COUNT.
        name, _, size = (self.instance_type or "").partition(":")
        name = {"H100MIG": "H100_40GB"}.get(name, name)
        if name in ACCELERATORS:
            count = re.fullmatch(r"([1-9][0-9]{0,3})(?:x[0-9]+x[0-9]+(?:x[0-9]+)?)?", size)
            return name, int(count[1]) if count else 1
        if self.accelerator is None:
            return None, 0
        name, _, size = self.accelerator.partition(":")
        return name, int(size or 1)
