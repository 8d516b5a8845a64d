"""The graph of a command's jobs: a trial for each point of a sweep, a node for each stage."""

import enum
import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ropeway.conf.credentials import redacted
from ropeway.conf.job import Job, StageJob
from ropeway.errors import Interrupted, RopewayError, RunFailed
from ropeway.pipelines.scheduling.decision import Action, Decision
from ropeway.pipelines.scheduling.workers.preflight import Inspection
from ropeway.pipelines.system.hashes import digest
from ropeway.pipelines.tracking.goal import Goal
from ropeway.pipelines.tracking.identity import settings
from ropeway.pipelines.tracking.journal import Journal, fold
from ropeway.pipelines.tracking.run import run_name
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import ID_TAG, PRUNED_TAG, History, StoredRun

Point = tuple[str, ...]  # an override for each swept key


class State(enum.StrEnum):
    """The state of a node."""

    WAITING = "waiting"
    RUNNING = "running"
    RAN = "ran"
    REUSED = "reused"
    GIVEN = "given"  # the run in `from_run` replaces this stage
    FAILED = "FAILED"
    STOPPED = "stopped"
    NOT_RUN = "not run"
    WOULD_RUN = "would run"


@dataclass(eq=False)
class Node:
    """One stage of one trial: its job, with all that is known about the job so far."""

    name: str
    trial: "Trial" = field(repr=False)
    stage: StageJob
    job: Job  # the stage's job, with its inputs filled in once they exist
    outputs: dict[str, str] = field(default_factory=dict)  # each output's artifact path, by name
    publishes: bool = False  # whether the stage publishes, as by registering a model
    inspection: Inspection | None = None  # a worker's answer about `job`
    decision: Decision | None = None
    state: State = State.WAITING
    error: RopewayError | Interrupted | None = None
    run_id: str | None = None  # the id by which `Store.find` finds the node's run
    run: StoredRun | None = None  # set once the store holds the node's results
    journal: Journal | None = None  # set once this command has started the job
    log: Path | None = None
    tags: dict[str, str] = field(default_factory=dict)
    history: History = field(default_factory=lambda: defaultdict(dict))
    _offsets: dict[Journal, int] = field(default_factory=dict)  # how far each journal was read

    @property
    def needs(self) -> list["Node"]:
        """The nodes that must succeed first."""
        sources = [source for source, _ in self.stage.inputs.values()]
        return [self.trial.nodes[name] for name in dict.fromkeys([*sources, *self.stage.after])]

    @property
    def stable_name(self) -> str:
        """A name that the node also has in later commands, even if their fixed settings differ."""
        point = digest(redacted(self.trial.point))[:8] if self.trial.point else ""
        return run_name([self.trial.job.choices.get("pipeline", ""), self.name, point], [], {}, "")

    @property
    def why(self) -> str:
        """The reason for the node's decision, as the user sees it."""
        return str(self.decision or "")

    @property
    def uris(self) -> dict[str, str]:
        """The artifact URI of each output, once the node has a stored run."""
        return {k: f"runs:/{self.run.id}/{x}" for k, x in self.outputs.items()} if self.run else {}

    @property
    def has_ended(self) -> bool:
        return self.state not in (State.WAITING, State.RUNNING)

    @property
    def has_result(self) -> bool:
        return self.state in (State.RAN, State.REUSED, State.GIVEN)

    @property
    def was_pruned(self) -> bool:
        return PRUNED_TAG in self.tags

    @property
    def blocks_others(self) -> bool:
        """Whether the nodes that need this one can never run."""
        return self.was_pruned or self.state in (State.FAILED, State.STOPPED, State.NOT_RUN)

    @property
    def goal(self) -> Goal:
        """The goal that the node is judged by.

        It is read from the run's tags, because the task, and so the metric, may depend on the data.
        """
        return Goal.of(self.tags, settings(self.job.config))

    @property
    def described_error(self) -> RopewayError | Interrupted:
        """The error of a node that has one, as the user sees it."""
        assert self.error
        return self.error if isinstance(self.error, Interrupted) else self.in_stage(self.error)

    def in_stage(self, error: RopewayError) -> RopewayError:
        """Returns the error with the stage's name, if the trial has stages."""
        return self.stage.error_in_stage(error, self.name) if self.trial.is_staged else error

    def last(self, metric: str) -> float | None:
        """Returns the metric's latest value, or None if there is none or it is not finite."""
        points = self.history.get(metric)
        return points[max(points)] if points and math.isfinite(points[max(points)]) else None

    def adopt(self, decision: Decision, store: Store) -> None:
        """Sets the node's decision, and loads the tags and metrics of the run that it names."""
        self.decision, self.error, self.run = decision, None, None
        self.tags, self.history = {}, defaultdict(dict)
        if run := decision.earlier:
            self.run_id, self.tags = run.tags.get(ID_TAG, run.id), dict(run.tags)
            curves = {"val/loss", f"val/{self.goal.monitor}"} & run.metrics.keys()
            self.history |= {name: {0: x} for name, x in run.metrics.items()}
            self.history |= store.history(run, curves)
            self.run = run if decision.action is Action.REUSE else None

    def end_as_decided(self) -> None:
        """Ends the node without running it, in the state that its decision implies."""
        assert self.decision
        if self.decision.action is Action.SKIP:
            self.state = State.NOT_RUN
        elif self.decision.action is not Action.REUSE:
            self.state = State.WOULD_RUN
        elif "diverged_at" in self.tags:
            self.state, self.error = State.FAILED, RunFailed(self.tags.get("error", "It diverged."))
        else:
            self.state = State.GIVEN if self.name == self.trial.given_stage else State.REUSED

    def end_as(self, twin: "Node") -> None:
        """Ends the node with the outcome of another trial's node that has an identical job."""
        self.decision = Decision(Action.REUSE, "done for another trial")
        self.state = twin.state if twin.error else State.REUSED
        self.error, self.run_id, self.run = twin.error, twin.run_id, twin.run
        self.tags, self.history = twin.tags, twin.history

    def read_journal(self) -> None:
        """Updates the tags and metrics with what the worker has added to the run's journal."""
        if (journal := self.journal) is None or not journal.first_record():
            return
        self.run_id = self.run_id or journal.id
        if records := journal.read(self._offsets.get(journal, 0)):
            self._offsets[journal] = records[-1][1]
            fold(records, self.tags, self.history)


class Trial:
    """One point of a sweep, with a node for each stage."""

    def __init__(self, point: Point, job: Job, number: int = 0) -> None:
        self.point, self.job, self.number = point, job, number
        self.parent_id: str | None = None  # set if the trial is a pipeline of stages
        # The name of the stage that the run in `from_run` replaces.
        self.given_stage = job.config.pipeline.from_run_replaces if job.config.from_run else None
        stages = job.stages or dict.fromkeys(job.config.pipeline.stages, StageJob(job, {}, ()))
        self.nodes = {name: Node(name, self, stage, stage.job) for name, stage in stages.items()}

    @cached_property
    def winner_nodes(self) -> list[Node]:
        """The nodes that run only if this trial is the best. `Plan.declare` must come first."""
        nodes: list[Node] = []
        for node in self.nodes.values() if self.is_staged else ():
            follows_winner_node = any(need in nodes for need in node.needs)
            if node.publishes or node.job.config.pipeline.winner_only or follows_winner_node:
                nodes.append(node)
        return nodes

    @cached_property
    def common_nodes(self) -> list[Node]:
        """The nodes that run whether or not this trial is the best."""
        return [node for node in self.nodes.values() if node not in self.winner_nodes]

    @property
    def columns(self) -> list[list[Node]]:
        """The nodes by depth: each stands one column after the last node that it needs."""
        depths: dict[Node, int] = {}
        columns: dict[int, list[Node]] = defaultdict(list)
        for node in self.nodes.values():
            depths[node] = max((depths[need] + 1 for need in node.needs), default=0)
            columns[depths[node]].append(node)
        return list(columns.values())

    @property
    def label(self) -> str:
        return " ".join(self.point) or "(no overrides)"

    @property
    def is_staged(self) -> bool:
        """Whether the trial is a pipeline of stages, and so has a parent of its own."""
        return bool(self.job.stages)

    @property
    def scored(self) -> Node:
        """The node whose validation score is the trial's: the last one that outputs weights."""
        trainers = [node for node in self.common_nodes if "weights" in node.outputs]
        return (trainers or self.common_nodes or self.winner_nodes)[-1]

    @property
    def run_id(self) -> str | None:
        return self.parent_id if self.is_staged else self.scored.run_id

    @property
    def failure(self) -> Node | None:
        """The first node that has an error, or None."""
        return next((node for node in self.nodes.values() if node.error), None)

    @property
    def has_finished(self) -> bool:
        """Whether all the common nodes have a result and none was pruned, so the trial can win."""
        return all(node.has_result and not node.was_pruned for node in self.common_nodes)

    @property
    def status(self) -> str:
        return "FAILED" if self.failure else "pruned" if self.scored.was_pruned else "finished"

    def curve(self) -> tuple[list[int], list[float]]:
        """Returns the number of examples seen at each validation, and the score there.

        The scores are signed so that higher is better.
        """
        node, goal = self.scored, self.scored.goal
        points = sorted(node.history[f"val/{goal.monitor}"].items())
        size = node.job.config.train.batch_size
        return [step * size for step, _ in points], [goal.sign * score for _, score in points]
