"""Every change that ninfer makes to Ray's behaviour, each with its reason. Import this module before Ray.

Ray has no public switches for what is patched here, which is why its version is pinned. The patches keep the private
cluster of --replicas on loopback and away from the clouds' metadata addresses, so check each one before moving the pin.
A cluster that --ray-address names belongs to the user, and gets only the variables below.
"""

import contextlib
import importlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

# Ray reads these as it is imported, and its processes inherit them. A value that the user has set wins.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")  # nothing is reported to Ray's makers
os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # Ray would take the lines of different requests for repeats
os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "120")  # a busy machine would restart the proxy for ever
os.environ.setdefault("RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S", "1")  # a replica shares its GIL with an engine
os.environ.setdefault("RAY_COLOR_PREFIX", "0")  # the log is often a file, and should hold no escape codes


@contextlib.contextmanager
def private_cluster() -> Iterator[None]:
    """A cluster that `ray.init` starts inside this block listens only on loopback, and runs only what Serve needs."""
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this is what keeps Ray's processes on loopback
        RAY_enable_metrics_collection="0",  # each replica has its own /metrics, and nothing reads Ray's
        RAY_worker_niceness="0",  # by default the engines would yield to every other process
    )
    with (
        # This process has already read the first of those variables, so its constant is set to match.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with the statistics off, the API server asks the clouds' metadata addresses where it runs.
        mock.patch("ray._private.node.Node.start_api_server"),
        # Ray gives up if its agent takes 15 s to start, as it may on a busy machine. The minimal agent is quicker, and
        # Ray starts that one when the dashboard's dependencies seem to be missing.
        mock.patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()),
        # The monitor is the autoscaler, which has nothing to scale.
        mock.patch("ray._private.node.Node.start_monitor"),
    ):
        yield


def keep_grpc_on_loopback() -> None:
    """Binds the gRPC port of this deployment's process to loopback. Call it from the deployment's constructor.

    Once the constructor returns, Serve would open that port on every interface, and no API key guards it.
    """
    of_serve: Any = importlib.import_module("ray.serve._private.replica")
    add_port = of_serve.add_port_to_grpc_server
    of_serve.add_port_to_grpc_server = lambda server, address: add_port(server, "127.0.0.1:0")
