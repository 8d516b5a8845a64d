"""One step as several programs, for batches of a few shapes. They hand one state around."""

import functools
from dataclasses import replace

import jax

from ropeway.devices import target
from ropeway.devices.target import Program, Sent, Signature, Step, Target, Tree


class ForAnyShape:
    """A `Program` that loads and compiles its step again for each new shape of rows.

    `signature` should have the largest rows, since they stand for all until others are compiled.
    """

    def __init__(self, device: Target, step: Step, signature: Signature) -> None:
        self._load, self._signature = functools.partial(device.load, step), signature
        self._first = self._holder = self._load(signature)  # the holder has the latest state
        self._programs = {_key(signature.rows): self._first}
        self.capacity, self.traffic = self._first.capacity, self._first.traffic
        self.compile, self.agree = self._first.compile, self._first.agree
        self.listings = self._first.listings

    def compile_for(self, rows: Tree) -> Program:
        """Returns the compiled program for one step's rows [batch, ...]."""
        if _key(rows) not in self._programs:
            shapes = Signature.of((), (), rows).rows
            program = self._load(replace(self._signature, rows=shapes, min_steps=self.capacity))
            program.compile()
            self._programs[_key(rows)] = program
        return self._programs[_key(rows)]

    def peak_bytes(self) -> int | None:
        return max(filter(None, map(target.peak_bytes, self._programs.values())), default=None)

    def write(self, state: Tree) -> None:
        self._holder.write(state)

    def send(self, shared: Tree, rows: Tree) -> Sent:
        one = jax.tree.map(lambda x: x[0], rows)
        if program := self._programs.get(_key(one)):
            return functools.partial(self._run, program, target.send(program, shared, rows))

        # Another thread may be sending, and only the one that runs the programs may compile.
        def compile_and_run() -> Tree:
            self.compile_for(one)
            return self.run(shared, rows)

        return compile_and_run

    def run(self, shared: Tree, rows: Tree) -> Tree:
        return self.send(shared, rows)()

    def _run(self, program: Program, sent: Sent) -> Tree:
        if program is not self._holder:
            target.hand_over(self._holder, program)
            self._holder = program
        return sent()

    def read(self, replica: int = 0) -> Tree:
        return self._holder.read(replica)

    def view(self) -> Tree:
        return target.state_in_place(self._holder)


def _key(rows: Tree) -> tuple[tuple[int, ...], ...]:
    return tuple(x.shape for x in jax.tree.leaves(rows))
