"""`--target sagemaker`: the image, and the requests that make an endpoint of it."""

from __future__ import annotations

import logging
from typing import Any

from foredraft.config import Config
from foredraft.packaging.container import build_context
from foredraft.packaging.deployment import prepare
from foredraft.packaging.files import Files, as_json
from foredraft.packaging.machines import SAGEMAKER_CPUS, SAGEMAKER_GPUS, smallest_machine
from foredraft.packaging.options import Options

logger = logging.getLogger("foredraft")

# The most that SageMaker allows for each.
_STARTUP_SECONDS = 3600
# The first host image whose driver runs CUDA 13.
_GPU_HOST = "al2023-ami-sagemaker-inference-gpu-4-1"


def files(config: Config, options: Options) -> Files:
    deployment = prepare(config, options)
    instance, num_gpus = smallest_machine(deployment, SAGEMAKER_GPUS, SAGEMAKER_CPUS)
    if num_gpus > deployment.num_gpus:
        logger.warning(
            "`%s` has %d GPUs, of which the config uses %d", instance, num_gpus, deployment.num_gpus
        )
    name = f"{deployment.name}-{deployment.version}"
    # An instance's large disk is mounted at /tmp.
    container = {"Image": deployment.image, "Environment": {"FOREDRAFT_CACHE": "/tmp/foredraft"}}
    variant: dict[str, Any] = {
        "VariantName": "primary",
        "ModelName": name,
        "InstanceType": instance,
        "InitialInstanceCount": options.replicas[0],
        "ModelDataDownloadTimeoutInSeconds": _STARTUP_SECONDS,
        "ContainerStartupHealthCheckTimeoutInSeconds": _STARTUP_SECONDS,
        "RoutingConfig": {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"},
    }
    if num_gpus:
        variant["InferenceAmiVersion"] = _GPU_HOST
    return build_context(deployment, name=name) | {
        "model.json": as_json({"ModelName": name, "PrimaryContainer": container}),
        "endpoint-config.json": as_json({"EndpointConfigName": name, "ProductionVariants": [variant]}),
    }
