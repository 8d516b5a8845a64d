"""Joining JAX's own distributed runtime."""

import os
import sys
from pathlib import Path

import jax

from ropeway.devices.hosts.rendezvous import Hosts

_EXTRA_SECONDS = 600  # added to Ropeway's own timeout, so that Ropeway reports a lost host first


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
    """Discards native code's stdout, where gloo reports each connection. Python's is kept."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", 1, sys.stdout.encoding, sys.stdout.errors)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 1)


def _bind_gloo_to(address: str) -> None:
    """Makes gloo listen on this address, and not on the one that the host's name resolves to.

    JAX has no public way to choose the address.
    """
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    client = distributed.global_state.client
    assert client

    def make_client() -> object:
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=address))

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)
