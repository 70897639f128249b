"""`--target vertex`: the image, and the commands that put it behind a Vertex AI endpoint."""

from __future__ import annotations

from foredraft.config import Config
from foredraft.packaging.container import PORT, build_context
from foredraft.packaging.deployment import prepare
from foredraft.packaging.files import Files
from foredraft.packaging.machines import VERTEX_ACCELERATORS, VERTEX_CPUS, VERTEX_GPUS, smallest_machine
from foredraft.packaging.options import Options


def files(config: Config, options: Options) -> Files:
    # Vertex only names the model's folder in Cloud Storage; the container downloads it.
    deployment = prepare(config, options, extras=("gcs",))
    machine, num_gpus = smallest_machine(deployment, VERTEX_GPUS, VERTEX_CPUS)
    accelerator = f"type={VERTEX_ACCELERATORS[deployment.gpu]},count={num_gpus}" if deployment.gpu else None
    script = deployment.render("vertex.sh", machine=machine, accelerator=accelerator, port=PORT)
    return build_context(deployment) | {"deploy.sh": script}
