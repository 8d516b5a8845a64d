"""All that Ropeway takes from JAX's private API, so that a new JAX can break only this file."""

import logging

from jax._src import compilation_cache, distributed, xla_bridge
from jax._src.core import InconclusiveDimensionOperation  # in jax.errors only since JAX 0.10.1
from jax._src.lib import _jax

from ropeway.disk_cache import Entry, cache_folder

__all__ = [
    "InconclusiveDimensionOperation",
    "bind_gloo_to",
    "quieten_back_ends",
    "replace_compilation_cache",
]


def quieten_back_ends() -> None:
    """Lets JAX log only errors while it looks for its back ends."""
    logging.getLogger(xla_bridge.__name__).setLevel(logging.ERROR)


def replace_compilation_cache() -> None:
    """Makes JAX keep its compiled programs as entries of Ropeway's cache.

    JAX's own cache writes in place and never replaces a damaged file. It has no public hook.
    """
    compilation_cache._cache = _Programs()  # type: ignore[assignment]


class _Programs:
    """XLA's compiled programs in Ropeway's cache, with the members that JAX asks of its own."""

    def __init__(self) -> None:
        self._path = cache_folder("xla")

    def get(self, key: str) -> bytes | None:
        return Entry("xla", key).find(lambda folder: (folder / "program").read_bytes())

    def put(self, key: str, value: bytes) -> None:
        Entry("xla", key).store(lambda folder: (folder / "program").write_bytes(value))


def bind_gloo_to(address: str) -> None:
    """Makes gloo listen on this address, and not on the one that the host's name resolves to.

    JAX has no public way to choose the address.
    """
    client = distributed.global_state.client
    assert client

    def make_client() -> object:
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=address))

    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)
