"""Runs a `ray` package on a real Ray, kills a replica, and prints what clients saw as JSON.

Start it with the Python that has the package installed, in a network namespace of its own.
"""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import ray
from ray import serve

CHAT = {"model": "", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "temperature": 0}


def running_replicas(controller):
    (application,) = ray.get(controller.get_serve_instance_details.remote())["applications"].values()
    assert application["status"] != "DEPLOY_FAILED", application["message"]
    replicas = application["deployments"].get("Replica", {}).get("replicas", [])
    return {replica["pid"] for replica in replicas if replica["state"] == "RUNNING"}


def wait_for_two(controller, without=None):
    deadline = time.monotonic() + 600
    while len(pids := running_replicas(controller) - {without}) < 2:
        assert time.monotonic() < deadline, serve.status()
        time.sleep(0.5)
    return sorted(pids)


def main(serve_file):
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema
    from yaml import safe_load

    # These two are what `ray start --head` and `serve deploy` do.
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=10**8, _node_ip_address="127.0.0.1")
    with open(serve_file) as file:  # noqa: PTH123
        config = ServeDeploySchema(**safe_load(file))
    serve.start(proxy_location=config.proxy_location, http_options=config.http_options.model_dump())
    _get_global_client().deploy_apps(config)
    controller = _get_global_client()._controller
    victim, _ = wait_for_two(controller)

    client = openai.OpenAI(
        base_url=f"http://127.0.0.1:{config.http_options.port}/v1", api_key="none", max_retries=5
    )

    def ask(_):
        return client.chat.completions.create(**CHAT).choices[0].message.content

    with ThreadPoolExecutor(4) as pool:
        before = list(pool.map(ask, range(12)))
        chunks = [
            c.choices[0].delta.content or "" for c in client.chat.completions.create(**CHAT, stream=True)
        ]
        os.kill(victim, signal.SIGKILL)
        after = list(pool.map(ask, range(12)))
    replaced = wait_for_two(controller, without=victim)
    print(json.dumps({"before": before, "chunks": chunks, "after": after, "replicas": len(replaced)}))
    serve.shutdown()
    ray.shutdown()


if __name__ == "__main__":
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # Ray's own processes inherit these. On a busy machine its proxy needs more than the default 5 s to start.
    os.environ.update(
        RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S="120", RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S="120"
    )
    main(sys.argv[1])
