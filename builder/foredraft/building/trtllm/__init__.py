"""Carries out a TensorRT-LLM plan. The library itself is imported only by the steps' own processes."""

from foredraft.building.trtllm.host import installed_version, unavailable_reason
from foredraft.building.trtllm.pipeline import Built, build_engines, cache_key

__all__ = ["Built", "build_engines", "cache_key", "installed_version", "unavailable_reason"]
