"""Planning: before anything runs, the jobs are checked and each node's state is predicted."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from ropeway.errors import UserError
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.scheduling import inputs, ranking
from ropeway.pipelines.scheduling.decision import Action, Decision, decide
from ropeway.pipelines.scheduling.graph import Node, Point, State, Trial
from ropeway.pipelines.scheduling.search.space import Space, in_trial
from ropeway.pipelines.scheduling.workers import preflight
from ropeway.pipelines.scheduling.workers.placement import Placement
from ropeway.pipelines.scheduling.workers.pool import WorkerPool
from ropeway.pipelines.scheduling.workers.work import Question
from ropeway.pipelines.tracking.connection import Unreachable
from ropeway.pipelines.tracking.identity import Identity
from ropeway.pipelines.tracking.provenance import code
from ropeway.pipelines.tracking.provenance.concealing import private_digest
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import ID_TAG, StoredRun

Answer = TypeVar("Answer")
BLOCKED = Decision(Action.SKIP, "an earlier stage stopped")
OUTRANKED = Decision(Action.SKIP, "only the best trial runs it")
_SEARCH_ROUNDS = 4  # an adaptive search runs in rounds, or it would have no results to learn from


class Plan:
    """A command's trials, as far as they are known before any job runs.

    The constructor checks the jobs, and gives each node the state that a dry run shows.
    """

    def __init__(self, space: Space, pool: WorkerPool) -> None:
        self.space, self.pool, self.store = space, pool, Store(space.config.tracking)
        self.placements: set[Placement] = set()
        self.is_offline = self._lacks_a_winner = False
        code.own_code()  # hashes the code at the start, so that a later edit is noticed
        self._known = {point: Trial(point, job) for point, job in space.known.items()}
        known = list(self._known.values())
        self.has_stages = any(trial.is_staged for trial in known)

        # Workers are allotted again after each round of answers, which tell more about the devices
        # and the memory that the jobs need. Only the nodes without inputs can be inspected yet.
        self._allot()
        self.declare(known)
        roots = [x for x in _nodes(known) if not x.stage.inputs and x.name != x.trial.given_stage]
        self._inspect(roots)
        self._allot()

        self.key = self._sweep_key(roots)
        self.earlier: StoredRun | None = None  # the parent of the sweep that this command continues
        self.trials = {n: self.trial(n, point) for n, point in self._chosen_points().items()}
        self._predict_states(list(self.trials.values()))

        # Only jobs that may run are built, so that a command with nothing new traces no model.
        has_all_points = len(self.trials) == space.search.total
        to_check = dict.fromkeys([*self.trials.values(), *([] if has_all_points else known)])
        may_run = [
            x
            for x in _nodes(to_check)
            if not x.stage.inputs and x.inspection and x.state in (State.WAITING, State.WOULD_RUN)
        ]
        self.placements.update(self._ask(preflight.check, may_run))
        self._allot()
        if space.search.adapts:
            self._require_one_goal([x for x in roots if x is x.trial.scored])

    @property
    def has_nothing_new(self) -> bool:
        """Whether an earlier command has completed this sweep, and no job would run again."""
        was_concluded = self.earlier is not None and self.earlier.status != "KILLED"
        is_due = any(x.state is State.WOULD_RUN for x in _nodes(self.trials.values()))
        is_complete = len(self.trials) == self.space.search.total and not self._lacks_a_winner
        return was_concluded and is_complete and not is_due

    def trial(self, number: int, point: Point) -> Trial:
        """Returns the trial at a point, with this number. A new point needs a free worker."""
        if (trial := self._known.get(point)) is None:
            self.declare([trial := Trial(point, self.space.job(point))])
        trial.number = number
        return trial

    def declare(self, trials: Sequence[Trial]) -> None:
        """Finds the outputs of pipelines' stages, and makes the checks that need no inputs."""
        staged = [trial for trial in trials if trial.is_staged]
        nodes = _nodes(staged)
        for node, found in zip(nodes, self._ask(preflight.declare, nodes), strict=True):
            node.outputs, node.publishes = found.outputs, found.publishes
            self.placements.add(found.placement)
        for trial in staged:
            try:
                inputs.check(trial)
            except UserError as error:
                raise in_trial(trial.point, error) from error

    def decide(self, node: Node) -> None:
        """Decides whether a node runs, resumes, waits or is reused.

        The node must have been inspected, unless the run in `from_run` replaces it.
        """
        if node.name == node.trial.given_stage:
            run = self.store.find_weights(str(node.trial.job.config.from_run))
            node.adopt(Decision(Action.REUSE, "from_run gives its result", run), self.store)
            return

        def look_up() -> None:
            sweep = self.earlier.tags[ID_TAG] if self.earlier else None
            decision = decide(node.job, node.inspection, self.store, node.stable_name, sweep)
            node.adopt(decision, self.store)

        node.adopt(Decision(Action.RUN, "the store cannot be reached"), self.store)
        self.if_online(look_up)

    def if_online(self, call: Callable[[], Answer]) -> Answer | None:
        """Makes a call to the store, or returns None if the store has become unreachable.

        A sweep can go on without the store. A pipeline of stages cannot, so there the error is
        raised.
        """
        try:
            return None if self.is_offline else call()
        except Unreachable as error:
            if self.has_stages:
                raise
            self.is_offline = True
            terminal.warn(f"{error} The sweep goes on, and reuses nothing more.")
            return None

    def _ask(self, question: Question[Answer], nodes: Sequence[Node]) -> list[Answer]:
        """Asks the workers a question about each node's job, and raises the first `UserError`."""
        jobs, answers = [node.job for node in nodes], []
        found = self.pool.ask(question, jobs, meanwhile=lambda: self.if_online(self.store.connect))
        for node, answer in zip(nodes, found, strict=True):
            if isinstance(answer, UserError):
                raise in_trial(node.trial.point, node.in_stage(answer))
            answers.append(answer)
        return answers

    def _inspect(self, nodes: Sequence[Node]) -> None:
        for node, inspection in zip(nodes, self._ask(preflight.inspect, nodes), strict=True):
            node.inspection = inspection
            self.placements.add(inspection.placement)

    def _allot(self) -> None:
        search, known = self.space.search, self._known.values()
        at_once = search.total
        if search.adapts and self.space.config.sweep.workers is None:
            at_once = max(1, at_once // _SEARCH_ROUNDS)
        threads = max(trial.job.config.device.threads or 0 for trial in known)
        width = max(len(column) for trial in known for column in trial.columns)
        self.pool.allot(at_once, width, self.placements, threads or None)

    def _sweep_key(self, roots: Sequence[Node]) -> str:
        """Returns a hash that identifies the sweep, with its data, code and devices."""
        search_settings = self.space.config.sweep.model_dump(exclude={"workers", "rerun", "trials"})
        inspections = [x.inspection for x in roots if x.inspection]
        origins = [(x.identity.tags, x.modules) for x in inspections]
        from_runs = [trial.job.config.from_run for trial in self._known.values()]
        pipelines = [trial.job.config.pipeline.stages for trial in self._known.values()]
        parts = [search_settings, origins, from_runs, pipelines, list(self._known)]
        return private_digest({"sweep": parts}, self.space.config.tracking)

    def _chosen_points(self) -> dict[int, Point]:
        """Finds the sweep that this one continues, and returns the points known so far.

        They are all of a grid's points, or those that an adaptive search drew in that earlier
        sweep. The keys are the trials' numbers.
        """
        search = self.space.search
        if self.space.is_sweep and not self.space.config.sweep.rerun:
            condition = f"tags.`sweep.key` = '{self.key}'"

            def last_that_ended() -> StoredRun | None:
                return next((x for x in self.store.runs(condition) if not x.is_alive()), None)

            self.earlier = self.if_online(last_that_ended)
        if not search.adapts:
            return dict(enumerate(search.known))
        if self.earlier is None:
            return {}
        children = self.store.runs(f"tags.`mlflow.parentRunId` = '{self.earlier.id}'")
        drawn = {int(run.tags["sweep.number"]): run.tags["sweep.point"] for run in children}
        points = {n: tuple(json.loads(drawn[n])) for n in sorted(drawn) if n < search.total}
        search.remember(points)
        return points

    def _predict_states(self, trials: Sequence[Trial]) -> None:
        self._predict_node_states([node for trial in trials for node in trial.common_nodes])
        for rivals in ranking.contests(trials):
            is_undecided = len(trials) < self.space.search.total or any(
                node.state is State.WOULD_RUN for trial in rivals for node in trial.common_nodes
            )
            has_rivals = self.space.search.total > 1
            winner = None if is_undecided and has_rivals else ranking.winner_of(rivals)
            self._lacks_a_winner |= winner is None
            undecided = Decision(Action.RUN, "only if this trial is the best")
            for node in (x for trial in rivals if trial is not winner for x in trial.winner_nodes):
                node.decision = undecided if is_undecided else OUTRANKED
                node.end_as_decided()
            self._predict_node_states(winner.winner_nodes if winner else [])

    def _predict_node_states(self, nodes: Sequence[Node]) -> None:
        """Decides the nodes in waves, as each can be inspected only once its inputs are known."""
        by_identity: dict[Identity, Node] = {}
        while wave := [x for x in nodes if not x.has_ended and all(n.has_ended for n in x.needs)]:
            for node in wave:
                node.decision = _decision_from_needs(node)
            to_decide = [x for x in wave if x.decision is None and x.name != x.trial.given_stage]
            for node in to_decide:
                inputs.fill(node, self.store)
            to_inspect = [x for x in to_decide if x.inspection is None]
            answers = self.pool.ask(preflight.inspect, [node.job for node in to_inspect])
            for node, answer in zip(to_inspect, answers, strict=True):
                if isinstance(answer, UserError):  # the scheduler raises it when the node is due
                    node.decision = Decision(Action.RUN, "it would fail", detail=str(answer))
                else:
                    node.inspection = answer
            for node in wave:
                if node.decision is None and node.inspection:
                    twin = by_identity.setdefault(node.inspection.identity, node)
                    if twin is not node:
                        node.end_as(twin)
                        continue
                if node.decision is None:
                    self.decide(node)
                node.end_as_decided()

    def _require_one_goal(self, nodes: Sequence[Node]) -> None:
        if not all(node.inspection and node.inspection.has_validation for node in nodes):
            raise UserError("A search is judged on validation data. Raise dataset.val_fraction.")
        monitors = sorted({goal.monitor for goal in self._ask(preflight.goal, nodes)})
        if len(monitors) > 1:
            raise UserError(
                f"A search needs one metric, and these trials have {' and '.join(monitors)}. "
                "Search each task alone."
            )


def _nodes(trials: Iterable[Trial]) -> list[Node]:
    return [node for trial in trials for node in trial.nodes.values()]


def _decision_from_needs(node: Node) -> Decision | None:
    """Returns the decision that follows from the states of earlier stages alone, if one does."""
    if any(need.blocks_others for need in node.needs):
        return BLOCKED
    sources = node.stage.inputs.values()
    missing = [".".join(x) for x in sources if node.trial.nodes[x[0]].run is None]
    if missing and node.name != node.trial.given_stage:
        return Decision(Action.RUN, f"{' and '.join(dict.fromkeys(missing))} will be new")
    return None
