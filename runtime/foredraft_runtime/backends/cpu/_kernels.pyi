"""The native module, built from runtime/kernels. Arguments out of range raise ValueError."""

import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_Bytes = NDArray[np.uint8]
_Floats = NDArray[np.float32]

LOGITS: int

class Format(enum.Enum):
    bf16 = 0
    int8 = 1
    int4 = 2
    uniform_int4 = 3

class Output(enum.Enum):
    store = 0
    add = 1
    swiglu = 2

def instruction_sets() -> list[str]: ...
def allocate(size: int, /) -> _Bytes:
    """Zeroed memory, in huge pages where the system has them."""

def read(data: _Bytes, num_threads: int, /) -> None:
    """Read the memory and do nothing with it: the floor that benchmarks compare with."""

class Matrix:
    def __init__(
        self, format: Format, outputs: int, inputs: int, group: int, rotation: int, exact: Sequence[int] = ()
    ) -> None: ...
    @property
    def num_bytes(self) -> int: ...

class Adapter:
    def add(
        self,
        product: int,
        down: Matrix,
        down_data: _Bytes,
        up: Matrix,
        up_data: _Bytes,
        input_scale: _Floats,
        /,
    ) -> None:
        """Add `up * down * input` to the product whose number `Model.add_product` returned."""

class Packer:
    def __init__(self, isa: str, num_threads: int, /) -> None: ...
    def pack(
        self, matrix: Matrix, rows: NDArray[np.uint16] | _Floats, factors: _Floats, packed: _Bytes
    ) -> bool:
        """Pack `rows * factors`, where uint16 holds bf16. False if a weight is not finite."""

class Model:
    def __init__(
        self,
        isa: str,
        num_threads: int,
        vocab_size: int,
        num_layers: int,
        num_heads: int,
        num_kv_heads: int,
        head_size: int,
        frequencies: _Floats,
        is_8bit: bool,
    ) -> None: ...
    def add_buffer(self, width: int, /) -> int: ...
    def add_embed(self, target: int, matrix: Matrix, data: _Bytes, scale: _Floats, /) -> None: ...
    def add_product(
        self,
        source: int,
        target: int,
        matrix: Matrix,
        data: _Bytes,
        input_scale: _Floats,
        bias: _Floats | None,
        norm_epsilon: float | None,
        output: Output,
    ) -> int: ...
    def add_attention(
        self,
        source: int,
        target: int,
        layer: int,
        window: int,
        query_norm: _Floats | None,
        key_norm: _Floats | None,
        norm_epsilon: float,
    ) -> None: ...
    def add_select(self, buffers: Sequence[int], /) -> None: ...
    @property
    def block_bytes(self) -> int: ...
    def allocate_cache(self, num_blocks: int, /) -> None: ...
    def forward(
        self,
        segments: Sequence[tuple[Sequence[int], int, Sequence[int], Sequence[int], int]],
        logits: _Floats,
        adapters: Sequence[Adapter | None] = (),
    ) -> None:
        """Each segment is (token_ids, start, block_table, parents, num_logits)."""
    def move_slots(self, block_table: Sequence[int], sources: Sequence[int], start: int, /) -> None: ...
    def read_block(self, block: int, to: _Bytes) -> None: ...
    def write_block(self, block: int, data: _Bytes, /) -> None: ...
    def top_candidates(self, logits: _Floats, ids: NDArray[np.int32], probabilities: _Floats) -> None: ...
