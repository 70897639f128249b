"""Does with a package what its platform would, with a folder standing for the container's root."""

import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import yaml

from tests.support.parrot import eventually

ABSOLUTE = re.compile(r"(?<![\w.])(/opt/foredraft|/app/data|/engines|/var/cache/foredraft)")


def manifests(package):
    """A Kubernetes package's resources by kind."""
    texts = [path.read_text() for path in sorted(package.glob("manifests/*.yaml"))]
    return {resource["kind"]: resource for text in texts for resource in yaml.safe_load_all(text)}


def is_ready(client, health):
    try:
        return client.get(health).is_success
    except httpx.TransportError:
        return False


@dataclass
class Container:
    """`install(script)` stands for running an install script, and returns the Python that it went into."""

    root: Path
    install: object
    env: dict = field(default_factory=dict)
    argv: list = field(default_factory=list)
    python: Path = None

    def inside(self, text):
        return ABSOLUTE.sub(lambda match: f"{self.root}{match[1]}", text)

    def environment(self, extra=()):
        outer = {
            name: value for name, value in os.environ.items() if not name.startswith(("FOREDRAFT", "PYTHON"))
        }
        own = {"PATH": f"{self.python.parent}{os.pathsep}{outer['PATH']}", "FOREDRAFT_HOST": "127.0.0.1"}
        own["XDG_CACHE_HOME"] = str(self.root / "home")
        return outer | own | {name: self.inside(value) for name, value in (self.env | dict(extra)).items()}

    def run(self, argv, env=()):
        """Returns what the command said."""
        argv = [self.inside(word) for word in argv]
        if argv[-1].endswith("install.sh"):
            self.python = self.install(Path(argv[-1]))
            return ""
        done = subprocess.run(argv, env=self.environment(env), cwd=self.root, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    def build_dockerfile(self, package):
        for line in (package / "Dockerfile").read_text().splitlines():
            instruction, _, rest = line.partition(" ")
            words = [word for word in shlex.split(rest) if not word.startswith("--mount")]
            if instruction == "COPY":
                shutil.copytree(package / words[0], self.inside(words[1]))
            elif instruction == "RUN" and words[0] != "apt-get":
                self.run(words)
            elif instruction == "ENV":
                self.env |= dict(word.split("=") for word in words)
            elif instruction in ("ENTRYPOINT", "CMD"):
                self.argv += json.loads(rest)

    def build_truss(self, context):
        """`context` is what Truss hands to Docker."""
        config = yaml.safe_load((context / "config.yaml").read_text())
        shutil.copytree(context / "data", self.inside("/app/data"))
        for command in config["build_commands"]:
            self.run(shlex.split(command))
        self.argv = shlex.split(config["docker_server"]["start_command"])

    @contextmanager
    def serving(self, health, argv=None, env=()):
        """Yield a client once `health` answers, then stop the container as platforms do."""
        log = self.root / "log"
        with log.open("w") as stderr:
            words = [self.inside(word) for word in argv or self.argv]
            process = subprocess.Popen(words, env=self.environment(env), cwd=self.root, stderr=stderr)

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"Listening on (\S+)\n", log.read_text())

        try:
            eventually(address, 120)
            with httpx.Client(base_url=address()[1], timeout=60, trust_env=False) as client:
                eventually(lambda: address() and is_ready(client, health), 120, pause=0.1)
                yield client
            process.terminate()
            assert process.wait(30) == 0, log.read_text()
        finally:
            process.kill()
            process.wait()
