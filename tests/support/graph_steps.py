"""An experiment's training step as a graph, with nothing compiled or run."""

from dataclasses import replace

from ropeway.devices.graph.ir import WHOLE
from ropeway.devices.graph.recognition import keep_whole
from ropeway.devices.graph.translate import Translation
from ropeway.devices.target import Signature
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.assembly.programs import Programs
from tests.support.driving import job, opened


def translated(overrides, replicas=1, whole=WHOLE):
    """For a back end with these whole operators."""
    assembly = Assembly.load(job(overrides).config.experiment)
    with opened(f"device=cpu parallel.devices={replicas}") as target:
        step = replace(Programs(assembly, target).step(), rewrite=keep_whole)
        now, batch = Programs(assembly, target).batches().first()
    signature = Signature.of(step.with_accumulators(step.state_shapes(), now, batch), now, batch)
    return Translation(step, signature, replicas, "any", whole)
