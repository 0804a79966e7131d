"""Connects to a Ray cluster, or starts one that is confined to this machine."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any
from unittest import mock

from pydantic import Field

from veridical.core.errors import InputError, describe_error
from veridical.core.options import Options
from veridical.core.plugins import import_extra

LOCAL_ADDRESS = "local"


class ClusterOptions(Options):
    """Set as `cluster.OPTION`."""

    workers: int | None = Field(None, ge=1, le=10_000)
    """The number of model replicas. By default, as many as fit on the live nodes."""
    gpus: float | None = Field(None, ge=0, le=1)
    """The GPU fraction per worker. By default 1 if there are GPUs and the device is not cpu."""
    cpus: int | None = Field(None, ge=1)
    """The cores per worker. By default, the smallest node's cores divided among its workers."""
    wait_seconds: float = Field(600, gt=0)
    """The timeout for the cluster to schedule at least one worker."""


@contextmanager
def connect_cluster(address: str) -> Iterator[None]:
    """Connect to Ray with its usage statistics off, and restore the environment on exit.

    If the caller has already connected, that connection is used and left open.
    """
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
        ray = import_extra("ray", extra="ray")
        if not ray.is_initialized():
            settings: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
            if address == LOCAL_ADDRESS:
                stack.enter_context(_restrict_to_loopback())
                settings["include_dashboard"] = False
            stack.callback(ray.shutdown)
            try:
                ray.init(address, **settings)
            except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
                raise InputError(
                    f"cannot connect to a Ray cluster at {address} ({describe_error(error)})"
                ) from None
        yield


@contextmanager
def _restrict_to_loopback() -> Iterator[None]:
    """Make a cluster started in this context listen only on loopback and require a token.

    Its API server is not started: even with no dashboard and no usage statistics, that process
    queries the cloud providers' metadata addresses to detect which one it runs on.
    """
    from ray._private import node, ray_constants

    raylet = import_module("ray._raylet")
    variables = {
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }

    def reload_config() -> None:
        raylet.Config.initialize("")
        raylet.AuthenticationTokenLoader.instance().reset_cache()

    try:
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            mock.patch.object(node.Node, "start_api_server"),
        ):
            reload_config()
            yield
    finally:
        reload_config()
