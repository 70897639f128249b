import pytest

from foredraft_runtime.backends import cpu
from foredraft_runtime.backends.cpu.native import instruction_sets


@pytest.fixture(params=instruction_sets() if cpu.is_available() else [])
def isa(request, monkeypatch):
    """Runs the test once for each instruction set of this CPU."""
    monkeypatch.setenv("FOREDRAFT_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    from tests.cpu.models import MODELS
    from tests.support.tiny import write_checkpoint

    root = tmp_path_factory.mktemp("cpu")
    return {name: write_checkpoint(root / name, kind, **config) for name, (kind, config) in MODELS.items()}
