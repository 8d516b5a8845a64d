"""Joining JAX's own distributed runtime."""

import os
import sys
from pathlib import Path

import jax

from ropeway.devices.hosts.rendezvous import Hosts

_EXTRA_SECONDS = 600  # seconds beyond Ropeway's own rendezvous, so that it speaks first


def initialize(hosts: Hosts) -> None:
    """Joins this host to JAX's distributed runtime. JAX's back ends must not have started."""
    place = hosts.place
    address = f"{place.coordinator}:{place.port}"
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
    jax.distributed.initialize(
        address,
        place.count,
        place.index,
        place.local_index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,  # the default is every interface
        heartbeat_timeout_seconds=round(hosts.timeout) + _EXTRA_SECONDS,
    )
    _bind_gloo_to(hosts.address)
    _silence_native_output()


def _silence_native_output() -> None:
    """gloo prints a line for each connection. Python's own output keeps its way out."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", 1, sys.stdout.encoding, sys.stdout.errors)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 1)


def _bind_gloo_to(address: str) -> None:
    """Left to itself it takes the address of the host's name. JAX has no public way to choose."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    client = distributed.global_state.client
    assert client

    def make_client() -> object:
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=address))

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)
