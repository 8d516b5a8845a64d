"""The loop that takes a graph's nodes through the workers, each as soon as it can go."""

import random
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from typing import Any

from ropeway.errors import Interrupted, RopewayError, RunFailed, UserError
from ropeway.pipelines.identity import digest
from ropeway.pipelines.scheduling import inputs, ranking
from ropeway.pipelines.scheduling.decision import Action, Decision
from ropeway.pipelines.scheduling.display import Display
from ropeway.pipelines.scheduling.graph import Node, State, Trial
from ropeway.pipelines.scheduling.parents import Parents
from ropeway.pipelines.scheduling.planning import BLOCKED, OUTRANKED, Plan
from ropeway.pipelines.scheduling.workers import preflight
from ropeway.pipelines.stages.stage import Pruner
from ropeway.pipelines.tracking import code
from ropeway.pipelines.tracking.claims import Claims
from ropeway.pipelines.tracking.run import RunSpec
from ropeway.pipelines.tracking.stored import MIXED_TAG

_POLL_SECONDS = 0.25
_CLAIM_SECONDS = 0.5, 1.5  # between tries, at random so that two commands fall out of step


class Scheduler:
    """The leader of a command. It works in one thread, and its workers do the computing."""

    def __init__(self, plan: Plan, parents: Parents, display: Display) -> None:
        self._plan, self._parents, self._display = plan, parents, display
        self._pool, self._search = plan.pool, plan.space.search
        self._claims = Claims(plan.store, parents.journal)
        self.trials: list[Trial] = []
        self._open: dict[Trial, list[Node]] = {}  # the trials under way, with their nodes
        self._pruners: dict[Node, Pruner | None] = {}
        self._calls: dict[Future[Any], tuple[Node, Callable[[Node, Any], None]]] = {}
        self._first: dict[str, Node] = {}  # of equal jobs, the one that stands for all
        self._claimed: set[Node] = set()
        self._held_until: dict[Node, float] = {}  # those that another command has
        self._is_drawing = True

    def run(self) -> None:
        """Runs every trial, and then the stages that are only for the winners."""
        try:
            self._run_open_trials()
            if self._search.total > 1:
                for rivals in ranking.contests(self.trials):
                    self._choose_among(rivals)
                self._run_open_trials()
        except BaseException as error:
            self._pool.close()  # so that children end before their parents
            for trial, nodes in self._open.items():
                for node in (x for x in nodes if not x.has_ended):
                    node.state = State.STOPPED if node.state is State.RUNNING else State.NOT_RUN
                    node.decision = BLOCKED if node.state is State.NOT_RUN else node.decision
                self._parents.close(trial, error)
            raise
        finally:
            with suppress(UserError):  # claims end with the command in any case
                self._release(list(self._claimed))

    def edited_modules(self) -> list[str]:
        """The modules that have changed since one of this command's results was computed."""
        nodes = [x for trial in self.trials for x in trial.nodes.values()]
        nodes = [node for node in nodes if node.state in (State.RAN, State.REUSED)]
        used = {
            x for node in nodes for x in node.tags.items() if x[0].startswith(code.MODULE_PREFIX)
        }
        edited = {name for tag in used for name in code.changed_since(dict([tag]))}
        mixed = {f"while {node.name} was interrupted" for node in nodes if MIXED_TAG in node.tags}
        return sorted({*edited, *code.edited_own_modules(), *mixed})

    def _run_open_trials(self) -> None:
        while True:
            while self._advance() or self._draw():
                pass
            if not self._open:
                return
            self._wait()

    def _advance(self) -> bool:
        """Moves one node on, or ends one trial. Returns whether there was anything to do."""
        asking = {node for node, _ in self._calls.values()}
        for trial, nodes in self._open.items():
            for node in nodes:
                if node.state is State.WAITING and node not in asking and self._try(node):
                    return True
            if all(node.has_ended for node in nodes):
                del self._open[trial]
                self._parents.close(trial)
                if trial.scored in nodes:
                    self._search.tell(trial)
                return True
        return False

    def _draw(self) -> bool:
        """Opens the next trial, if there is room. A grid moves on past another command's jobs."""
        held = set() if self._search.adapts else {node.trial for node in self._held_until}
        has_room = len(self._open.keys() - held) < self._pool.trials_at_once
        if not (self._is_drawing and has_room and self._has_free_worker()):
            return False
        number = len(self.trials)
        if number == self._search.total or not (drawn := self._search.ask(number)):
            self._is_drawing = False
            return False
        point, pruner = drawn
        self.trials.append(
            trial := self._plan.trials.get(number) or self._plan.trial(number, point)
        )
        self._pruners[trial.scored] = pruner
        has_rivals = self._search.total > 1
        for node in trial.for_winner if has_rivals else ():
            node.state, node.decision, node.error = State.NOT_RUN, OUTRANKED, None
            node.run, node.tags = None, {}
        self._begin(trial, trial.for_all if has_rivals else list(trial.nodes.values()))
        return True

    def _begin(self, trial: Trial, nodes: list[Node]) -> None:
        for node in nodes:
            node.state = State.WAITING
        self._parents.open(trial)
        self._open[trial] = nodes

    def _choose_among(self, rivals: list[Trial]) -> None:
        errors = (node.error for trial in rivals for node in trial.for_all)
        if not any(trial.has_finished for trial in rivals):
            return None
        if any(error and error.is_temporary for error in errors):
            cause = "a trial was cut off, and may be the best. The same command goes on with it"
        elif winner := ranking.winner_of(rivals):
            return self._begin(winner, winner.for_winner)
        else:
            cause = "no finished trial has a validation score to choose it by"
        stage = ranking.ranked(rivals)[0].for_winner[0]
        return self._end(stage, RunFailed(f"It is only for the best trial, and {cause}."))

    def _try(self, node: Node) -> bool:
        try:
            return self._step(node)
        except RopewayError as error:
            self._end(node, error)
            return True

    def _step(self, node: Node) -> bool:
        """Takes a waiting node one step further, if it can. Returns whether it did."""
        if not all(need.has_ended for need in node.needs):
            return False
        if any(need.blocks_others for need in node.needs):
            node.adopt(BLOCKED, self._plan.store)
            return self._end_unrun(node)
        if node.name == node.trial.given:
            self._plan.decide(node)
            return self._end_unrun(node)
        if not inputs.fill(node, self._plan.store):
            if has_worker := self._has_free_worker():
                self._calls[self._pool.ask_one(preflight.inspect, node.job)] = node, self._inspected
            return has_worker
        if (first := self._first_of_its_kind(node)) is not node:
            return first.has_ended and self._end_unrun(node, first)
        if node.run and node.decision and node.decision.action is Action.REUSE:  # as foreseen
            return self._end_unrun(node)
        if not self._has_free_worker() or time.monotonic() < self._held_until.get(node, 0):
            return False
        return self._claim_and_decide(node)

    def _first_of_its_kind(self, node: Node) -> Node:
        """The node that runs for all of this identity. If it is cut off, the next does."""
        first = self._first.setdefault(key := _key(node), node)
        if first.error and first.error.is_temporary:
            self._release([first])
            first = self._first[key] = node
        return first

    def _claim_and_decide(self, node: Node) -> bool:
        """In this order, since the command that had the claim may just have finished the job."""
        plan, was_held = self._plan, self._held_until.pop(node, None)
        if node in node.trial.for_winner and (edited := self.edited_modules()):
            raise RunFailed(
                f"The code changed while this ran ({', '.join(edited)}), so nothing is published. "
                "The same command runs again what is out of date."
            )
        if rival := plan.if_online(lambda: self._claim(node)):
            node.adopt(
                Decision(Action.WAIT, "another command has it", None, str(rival)), plan.store
            )
        else:
            if was_held:
                plan.store.refresh()  # that command may have died, with records still on disk
            plan.decide(node)
        assert node.decision
        if node.decision.action in (Action.RUN, Action.RESUME):
            return self._start(node)
        self._release([node])
        if node.decision.action is Action.REUSE:
            return self._end_unrun(node)
        self._held_until[node] = time.monotonic() + random.uniform(*_CLAIM_SECONDS)
        if not was_held:
            self._display.show(node)
        return True

    def _claim(self, node: Node) -> object:
        if node.job.config.sweep.rerun:
            return None
        if (rival := self._claims.take(_key(node))) is None:
            self._claimed.add(node)
        return rival

    def _release(self, nodes: list[Node]) -> None:
        """A claim goes only once the store shows what came of it."""

        def release(node: Node) -> None:
            if node.journal and node.journal.pending_mark.exists():
                self._plan.store.delivered(node.journal)
            self._claims.release(_key(node))

        for node in filter(self._claimed.__contains__, nodes):
            self._claimed.remove(node)
            self._plan.if_online(lambda: release(node))  # noqa: B023 (called at once)

    def _start(self, node: Node) -> bool:
        def note_retry(spec: RunSpec) -> None:
            node.decision = Decision(Action.RESUME, "resumed after its worker was lost")
            node.journal = spec.journal

        spec = self._parents.spec_for(node)
        node.state, node.journal = State.RUNNING, spec.journal
        node.run_id = spec.run_id if spec.resumes else None
        node.log = self._parents.journal.folder / "logs" / f"{spec.name}.log"
        call = self._pool.start(node.job, spec, self._pruners.get(node), node.log, note_retry)
        self._calls[call] = node, self._ran
        self._display.show(node)
        return True

    def _wait(self) -> None:
        """Waits a moment for the workers, and takes what they have logged or answered."""
        done = wait(self._calls, _POLL_SECONDS, FIRST_COMPLETED).done
        if not self._calls:
            time.sleep(_POLL_SECONDS)
        for node, _ in self._calls.values():
            node.follow()
        for call in done:
            node, take = self._calls.pop(call)
            try:
                take(node, call.result())
            except RopewayError as error:
                self._end(node, error)
            except Interrupted as error:
                if call.exception() is not error:  # the signal came to this process
                    raise
                self._end(node, error)
        ended = [x for x in self._claimed if x.has_ended]
        self._release([x for x in ended if not (x.journal and x.journal.pending_mark.exists())])
        self._display.refresh()

    def _inspected(self, node: Node, inspection: preflight.Inspection) -> None:
        node.inspection = inspection

    def _ran(self, node: Node, _: None) -> None:
        if self._plan.has_stages and node.journal:  # later stages take its outputs from the store
            node.run = self._plan.store.delivered(node.journal)
        node.state = State.RAN
        self._display.show(node)

    def _end(self, node: Node, error: RopewayError | Interrupted) -> None:
        node.state = State.STOPPED if isinstance(error, Interrupted) else State.FAILED
        node.error = error
        self._display.show(node)

    def _end_unrun(self, node: Node, twin: Node | None = None) -> bool:
        node.end_as(twin) if twin else node.end_as_decided()
        if node.has_result:
            self._parents.point_to(node)
        self._display.show(node)
        return True

    def _has_free_worker(self) -> bool:
        return len(self._calls) < self._pool.allotment.workers


def _key(node: Node) -> str:
    assert node.inspection
    return digest(node.inspection.identity.tags)
