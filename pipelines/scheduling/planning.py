"""A command's graph before anything runs: its jobs checked, and their fates foreseen."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from ropeway.conf.job import Job
from ropeway.errors import UserError
from ropeway.pipelines import identity, terminal
from ropeway.pipelines.identity import Identity
from ropeway.pipelines.scheduling import inputs, ranking
from ropeway.pipelines.scheduling.decision import Action, Decision, decide
from ropeway.pipelines.scheduling.graph import Node, Point, State, Trial
from ropeway.pipelines.scheduling.search.space import Space, in_trial
from ropeway.pipelines.scheduling.workers import preflight
from ropeway.pipelines.scheduling.workers.placement import Placement
from ropeway.pipelines.scheduling.workers.pool import WorkerPool
from ropeway.pipelines.tracking import code
from ropeway.pipelines.tracking.store import Store, Unreachable
from ropeway.pipelines.tracking.stored import ID_TAG, StoredRun

Answer = TypeVar("Answer")
BLOCKED = Decision(Action.SKIP, "an earlier stage stopped")
OUTRANKED = Decision(Action.SKIP, "only the best trial runs it")
_ROUNDS_OF_A_SEARCH = 4


class Plan:
    """The trials that are known in advance. Each node has the state that a dry run shows."""

    def __init__(self, space: Space, pool: WorkerPool) -> None:
        self.space, self.pool, self.store = space, pool, Store(space.config.tracking)
        self.placements: set[Placement] = set()
        self.is_offline = self._lacks_a_winner = False
        code.own_code()  # now, so that an edit from here on is noticed
        self._known = {point: Trial(point, job) for point, job in space.known.items()}
        known = list(self._known.values())
        self.has_stages = any(trial.is_staged for trial in known)
        self._allot()
        self.declare(known)
        sources = [x for x in _nodes(known) if not x.stage.inputs and x.name != x.trial.given]
        self._inspect(sources)
        self._allot()
        self.key = self._key(sources)
        self.earlier: StoredRun | None = None  # the sweep that this one continues
        self.trials = {n: self.trial(n, point) for n, point in self._drawn_before().items()}
        self._foresee(list(self.trials.values()))
        # Only what may run is built, so that a command with nothing new traces no model.
        is_complete = len(self.trials) == space.search.total
        due = [
            x
            for x in _nodes(dict.fromkeys([*self.trials.values(), *([] if is_complete else known)]))
            if not x.stage.inputs and x.inspection and x.state in (State.WAITING, State.WOULD_RUN)
        ]
        self.placements.update(self._ask(preflight.check, due))
        self._allot()
        if space.search.adapts:
            self._require_one_goal([x for x in sources if x is x.trial.scored])

    @property
    def has_nothing_new(self) -> bool:
        was_concluded = self.earlier is not None and self.earlier.status != "KILLED"
        is_due = any(x.state is State.WOULD_RUN for x in _nodes(self.trials.values()))
        is_complete = len(self.trials) == self.space.search.total and not self._lacks_a_winner
        return was_concluded and is_complete and not is_due

    def trial(self, number: int, point: Point) -> Trial:
        """The trial at a point. For one that is not known yet, it needs a free worker."""
        if (trial := self._known.get(point)) is None:
            self.declare([trial := Trial(point, self.space.job(point))])
        trial.number = number
        return trial

    def declare(self, trials: Sequence[Trial]) -> None:
        """Makes the checks of a pipeline's stages that need no stage's output."""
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
        """Gives a node its decision. It has been inspected, unless `from_run` stands in for it."""
        if node.name == node.trial.given:
            run = self.store.find_weights(str(node.trial.job.config.from_run))
            return node.adopt(Decision(Action.REUSE, "from_run stands in", run), self.store)

        def look_up() -> None:
            sweep = self.earlier.tags[ID_TAG] if self.earlier else None
            node.adopt(decide(node.job, node.inspection, self.store, node.place, sweep), self.store)

        node.adopt(Decision(Action.RUN, "the store cannot be reached"), self.store)
        return self.if_online(look_up)

    def if_online(self, call: Callable[[], Answer]) -> Answer | None:
        """Calls the store. A sweep does without one that has gone, and a pipeline cannot."""
        try:
            return None if self.is_offline else call()
        except Unreachable as error:
            if self.has_stages:
                raise
            self.is_offline = True
            terminal.warn(f"{error} The sweep goes on, and reuses nothing more.")
            return None

    def _ask(
        self, question: Callable[[Job, int | None], Answer], nodes: Sequence[Node]
    ) -> list[Answer]:
        answers = self.pool.ask(question, [node.job for node in nodes], self._warm_up_the_store)
        for node, answer in zip(nodes, answers, strict=True):
            if isinstance(answer, UserError):
                within = node.stage.located(answer, node.name) if node.trial.is_staged else answer
                raise in_trial(node.trial.point, within)
        return answers  # type: ignore[return-value]

    def _warm_up_the_store(self) -> None:
        self.if_online(self.store.connect)

    def _inspect(self, nodes: Sequence[Node]) -> None:
        for node, inspection in zip(nodes, self._ask(preflight.inspect, nodes), strict=True):
            node.inspection = inspection
            self.placements.add(inspection.placement)

    def _allot(self) -> None:
        search, known = self.space.search, self._known.values()
        at_once = search.total
        if search.adapts and self.space.config.sweep.workers is None:
            at_once = max(1, at_once // _ROUNDS_OF_A_SEARCH)  # or it has no results to learn from
        threads = max(trial.job.config.device.threads or 0 for trial in known)
        self.pool.allot(at_once, max(map(_width, known)), self.placements, threads or None)

    def _key(self, sources: Sequence[Node]) -> str:
        """Equal for two commands that are the same sweep, on the same data, code and devices."""
        how = self.space.config.sweep.model_dump(exclude={"workers", "rerun", "trials"})
        found = [x.inspection for x in sources if x.inspection]
        origins = [(x.identity.tags, x.modules) for x in found]
        given = [trial.job.config.from_run for trial in self._known.values()]
        pipelines = [trial.job.config.pipeline.stages for trial in self._known.values()]
        return identity.digest([how, origins, given, pipelines, list(self._known)])

    def _drawn_before(self) -> dict[int, Point]:
        """All of a grid's points. Of a search's, those that an earlier start has drawn."""
        search = self.space.search
        if self.space.is_sweep and not self.space.config.sweep.rerun:
            same = f"tags.`sweep.key` = '{self.key}'"
            self.earlier = self.if_online(
                lambda: next((run for run in self.store.runs(same) if not run.is_alive()), None)
            )
        if not search.adapts:
            return dict(enumerate(search.known))
        if self.earlier is None:
            return {}
        children = self.store.runs(f"tags.`mlflow.parentRunId` = '{self.earlier.id}'")
        drawn = {int(run.tags["sweep.number"]): run.tags["sweep.point"] for run in children}
        points = {n: tuple(json.loads(drawn[n])) for n in sorted(drawn) if n < search.total}
        search.remember(points)
        return points

    def _foresee(self, trials: Sequence[Trial]) -> None:
        self._foresee_nodes([node for trial in trials for node in trial.for_all])
        for rivals in ranking.contests(trials):
            is_open = len(trials) < self.space.search.total or any(
                node.state is State.WOULD_RUN for trial in rivals for node in trial.for_all
            )
            winner = None if is_open and self.space.search.total > 1 else ranking.winner_of(rivals)
            self._lacks_a_winner |= winner is None
            undecided = Decision(Action.RUN, "only if this trial is the best")
            for node in (x for trial in rivals if trial is not winner for x in trial.for_winner):
                node.decision = undecided if is_open else OUTRANKED
                node.end_as_decided()
            self._foresee_nodes(winner.for_winner if winner else [])

    def _foresee_nodes(self, nodes: Sequence[Node]) -> None:
        """In waves, as a node can be inspected only once its inputs are known to be reused."""
        first: dict[Identity, Node] = {}
        while wave := [x for x in nodes if not x.has_ended and all(n.has_ended for n in x.needs)]:
            for node in wave:
                node.decision = _decision_by_the_graph(node)
            asked = [x for x in wave if x.decision is None and x.name != x.trial.given]
            new = [x for x in asked if not inputs.fill(x, self.store)]
            answers = self.pool.ask(preflight.inspect, [node.job for node in new])
            for node, answer in zip(new, answers, strict=True):
                if isinstance(answer, UserError):  # which the run will meet in its turn
                    node.decision = Decision(Action.RUN, "it would fail", detail=str(answer))
                else:
                    node.inspection = answer
            for node in wave:
                if node.decision is None and node.inspection:
                    twin = first.setdefault(node.inspection.identity, node)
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


def _decision_by_the_graph(node: Node) -> Decision | None:
    if any(need.blocks_others for need in node.needs):
        return BLOCKED
    sources = node.stage.inputs.values()
    unmade = [".".join(x) for x in sources if node.trial.nodes[x[0]].run is None]
    if unmade and node.name != node.trial.given:
        return Decision(Action.RUN, f"{' and '.join(dict.fromkeys(unmade))} will be new")
    return None


def _width(trial: Trial) -> int:
    """About how many of its stages can run at once: the most that stand at one depth."""
    depths: dict[Node, int] = {}
    for node in trial.nodes.values():
        depths[node] = max((depths[need] + 1 for need in node.needs), default=0)
    return max(map(list(depths.values()).count, depths.values()))
