"""Generation on a target that JAX cannot call directly: one step of a program for each token."""

import jax
import numpy as np

from ropeway.devices.target import Signature, Target, Tree
from ropeway.pipelines.data.fields.sampling import CHUNK, Decoder
from ropeway.pipelines.tasks.decoding import empty_cache, next_logits
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.programs import LoadedProgram
from ropeway.pipelines.training.state import Weights


class StepwiseModel(LoadedProgram):
    """A language model whose weights and key-value cache stay on a target with one replica.

    The cache is never emptied, as a position is always written before it is read.
    """

    def __init__(self, target: Target, network: Network, capacity: int, texts: int) -> None:
        def step(state: Tree, _shared: Tree, rows: Tree) -> tuple[Tree, Tree]:
            (weights, cache), (token, position) = state, rows

            def call(model: Tree, token: jax.Array) -> Tree:
                return next_logits(model, token, (position[0], cache))

            logits, (_, cache) = target.info.rewrite(
                lambda: network.call(call, weights, token).result
            )
            return (weights, cache), logits

        self._capacity, self._texts = capacity, texts
        _, self._cache = empty_cache(network.structure, capacity, texts)
        rows = np.zeros((texts, 1), np.int32), np.zeros(1, np.int32)
        signature = Signature.of((network.shapes, self._cache), (), rows, CHUNK, CHUNK)
        super().__init__(target.load(step, signature))

    def decoder(self, weights: Weights) -> Decoder:
        """Writes the weights to the target, and returns a `Decoder` that runs there.

        The key-value cache stays on the target, so the decoder's `cache` is only the number of
        tokens that have been read.
        """
        self.compile()
        self.program.write((weights, self._cache))

        def extend(tokens: np.ndarray, start: int) -> tuple[np.ndarray, int]:
            positions = np.arange(start, end := start + tokens.shape[1], dtype=np.int32)
            logits = self.program.run((), (tokens.T[..., None], positions[:, None]))
            return logits[-1, 0], end

        return Decoder(self._capacity, lambda: 0, extend, self._texts)
