"""The leader's loop, which hands each node's job to a worker as soon as the job can run."""

import random
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

from ropeway.errors import Interrupted, RopewayError, RunFailed, UserError
from ropeway.pipelines.scheduling import inputs, ranking
from ropeway.pipelines.scheduling.decision import Action, Decision
from ropeway.pipelines.scheduling.display import Display
from ropeway.pipelines.scheduling.graph import Node, State, Trial
from ropeway.pipelines.scheduling.parents import Parents
from ropeway.pipelines.scheduling.planning import BLOCKED, OUTRANKED, Plan
from ropeway.pipelines.scheduling.workers import preflight
from ropeway.pipelines.stages.stage import Pruner
from ropeway.pipelines.system.hashes import digest
from ropeway.pipelines.tracking.goal import INCOMPARABLE
from ropeway.pipelines.tracking.provenance import code
from ropeway.pipelines.tracking.run import RunSpec
from ropeway.pipelines.tracking.stored import MIXED_TAG, StoredRun
from ropeway.pipelines.tracking.sweeps import Claims

_POLL_SECONDS = 0.25
_CLAIM_RETRY_SECONDS = 0.5, 1.5  # a random wait, so that two commands do not collide again


class Scheduler:
    """Runs a planned graph. It works in one thread, and the workers do the computing.

    A node waits for the nodes that it needs. Then its inputs are filled in, a worker inspects its
    job, and the job is claimed, decided and run. The node ends earlier if it need not run. The
    methods that make these moves return whether they did, and the loop waits when nothing moves.
    """

    def __init__(self, plan: Plan, parents: Parents, display: Display) -> None:
        self._plan, self._parents, self._display = plan, parents, display
        self._pool, self._search = plan.pool, plan.space.search
        self._claims = Claims(plan.store, parents.journal)
        self.trials: list[Trial] = []
        self._active: dict[Trial, list[Node]] = {}  # the trials under way, and their nodes to run
        self._pruners: dict[Node, Pruner | None] = {}
        self._calls: dict[Future[Any], Node] = {}  # to workers, which inspect or run these nodes
        self._representatives: dict[str, Node] = {}  # for each identity, the node that runs it
        self._claimed: set[Node] = set()
        self._retry_claim_at: dict[Node, float] = {}  # for jobs that another command has
        self._has_more_trials = True

    def run(self) -> None:
        """Runs every trial, and then the stages that are only for the winners."""
        try:
            self._run_active_trials()
            if self._search.total > 1:
                for rivals in ranking.contests(self.trials):
                    self._activate_winner(rivals)
                self._run_active_trials()
        except BaseException as error:
            self._pool.close()  # first, so that the jobs' runs end before their parents
            for trial, nodes in self._active.items():
                for node in (x for x in nodes if not x.has_ended):
                    node.state = State.STOPPED if node.state is State.RUNNING else State.NOT_RUN
                    node.decision = BLOCKED if node.state is State.NOT_RUN else node.decision
                self._parents.close(trial, error)
            raise
        finally:
            # A failure here is not worth a warning, as a claim lapses when its command ends.
            if not self._plan.is_offline:
                with suppress(UserError):
                    for node in self._claimed:
                        self._withdraw_claim(node)

    def edited_modules(self) -> list[str]:
        """Returns the modules that have changed since any result of this command was computed."""
        nodes = [x for trial in self.trials for x in trial.nodes.values()]
        nodes = [node for node in nodes if node.state in (State.RAN, State.REUSED)]
        module_tags = {
            x for node in nodes for x in node.tags.items() if x[0].startswith(code.MODULE_PREFIX)
        }
        edited = {name for tag in module_tags for name in code.changed_since(dict([tag]))}
        mixed = {f"while {node.name} was interrupted" for node in nodes if MIXED_TAG in node.tags}
        return sorted({*edited, *code.edited_own_modules(), *mixed})

    def _run_active_trials(self) -> None:
        while True:
            while self._advance() or self._start_next_trial():
                pass
            if not self._active:
                return
            self._wait()

    def _advance(self) -> bool:
        """Moves one waiting node on, or closes one trial whose nodes have all ended."""
        busy = set(self._calls.values())
        for trial, nodes in self._active.items():
            for node in nodes:
                can_move = node.state is State.WAITING and node not in busy
                if can_move and self._advance_node(node):
                    return True
            if all(node.has_ended for node in nodes):
                del self._active[trial]
                self._parents.close(trial)
                if trial.scored in nodes and not ranking.are_incomparable(self.trials):
                    self._search.tell(trial)
                return True
        return False

    def _start_next_trial(self) -> bool:
        """Asks the search for the next point and activates its trial, if there is room."""
        # A grid's trial that waits for another command takes up no room.
        blocked = set() if self._search.adapts else {node.trial for node in self._retry_claim_at}
        has_room = len(self._active.keys() - blocked) < self._pool.trials_at_once
        if not (self._has_more_trials and has_room and self._has_free_worker()):
            return False
        number = len(self.trials)
        if number == self._search.total or not (drawn := self._search.ask(number)):
            self._has_more_trials = False
            return False
        point, pruner = drawn
        trial = self._plan.trials.get(number) or self._plan.trial(number, point)
        self.trials.append(trial)
        self._pruners[trial.scored] = None if ranking.are_incomparable(self.trials) else pruner
        has_rivals = self._search.total > 1
        for node in trial.winner_nodes if has_rivals else ():
            node.state, node.decision, node.error = State.NOT_RUN, OUTRANKED, None
            node.run, node.tags = None, {}
        self._activate(trial, trial.common_nodes if has_rivals else list(trial.nodes.values()))
        return True

    def _activate(self, trial: Trial, nodes: list[Node]) -> None:
        for node in nodes:
            node.state = State.WAITING
        self._parents.open(trial)
        self._active[trial] = nodes

    def _activate_winner(self, rivals: list[Trial]) -> None:
        """Activates the best trial's winner nodes, or records why no winner can be chosen."""
        errors = (node.error for trial in rivals for node in trial.common_nodes)
        if not any(trial.has_finished for trial in rivals):
            return
        if any(error and error.is_temporary for error in errors):
            cause = "a trial was cut off, and may be the best. The same command goes on with it"
        elif winner := ranking.winner_of(rivals):
            self._activate(winner, winner.winner_nodes)
            return
        elif ranking.are_incomparable(rivals):
            cause = INCOMPARABLE
        else:
            cause = "no finished trial has a validation score to choose it by"
        node = ranking.ranked(rivals)[0].winner_nodes[0]
        self._end_with_error(
            node, RunFailed(f"This stage runs only for the best trial, and {cause}.")
        )

    def _advance_node(self, node: Node) -> bool:
        try:
            return self._make_next_move(node)
        except RopewayError as error:
            self._end_with_error(node, error)
            return True

    def _make_next_move(self, node: Node) -> bool:
        """Makes a waiting node's next move, if that is possible yet."""
        if not all(need.has_ended for need in node.needs):
            return False
        if any(need.blocks_others for need in node.needs):
            node.adopt(BLOCKED, self._plan.store)
            return self._end_without_running(node)
        if node.name == node.trial.given_stage:
            self._plan.decide(node)
            return self._end_without_running(node)
        inputs.fill(node, self._plan.store)
        if node.inspection is None:
            if has_worker := self._has_free_worker():
                self._calls[self._pool.ask_one(preflight.inspect, node.job)] = node
            return has_worker
        if (twin := self._representative_of(node)) is not node:
            return twin.has_ended and self._end_without_running(node, twin)
        if node.run and node.decision and node.decision.action is Action.REUSE:  # as planned
            return self._end_without_running(node)
        if not self._has_free_worker() or time.monotonic() < self._retry_claim_at.get(node, 0):
            return False
        return self._claim_and_decide(node)

    def _representative_of(self, node: Node) -> Node:
        """Returns the node that runs the job for all nodes with the same identity.

        That is the first to ask. If it ends with a temporary error, the next to ask takes over.
        """
        first = self._representatives.setdefault(key := _identity_key(node), node)
        if first.error and first.error.is_temporary:
            self._release(first)
            first = self._representatives[key] = node
        return first

    def _claim_and_decide(self, node: Node) -> bool:
        """Claims a node's job, decides it, and then starts it, reuses it or waits.

        The claim comes first, because the command that last held it may just have finished the job.
        """
        plan, was_claimed_elsewhere = self._plan, self._retry_claim_at.pop(node, None)
        if node in node.trial.winner_nodes and (edited := self.edited_modules()):
            raise RunFailed(
                f"The code changed while this ran ({', '.join(edited)}), so nothing is published. "
                "The same command runs again what is out of date."
            )
        if holder := plan.if_online(lambda: self._claim(node)):
            decision = Decision(Action.WAIT, "another command has it", detail=str(holder))
            node.adopt(decision, plan.store)
        else:
            if was_claimed_elsewhere:
                plan.store.refresh()  # that command may have died, with records still on disk
            plan.decide(node)
        assert node.decision
        if node.decision.action in (Action.RUN, Action.RESUME):
            return self._start(node)
        self._release(node)
        if node.decision.action is Action.REUSE:
            return self._end_without_running(node)
        self._retry_claim_at[node] = time.monotonic() + random.uniform(*_CLAIM_RETRY_SECONDS)
        if not was_claimed_elsewhere:
            self._display.show(node)
        return True

    def _claim(self, node: Node) -> StoredRun | None:
        """Claims a node's job and returns None, or returns the parent that holds the claim."""
        if node.job.config.sweep.rerun:
            return None
        if (holder := self._claims.take(_identity_key(node))) is None:
            self._claimed.add(node)
        return holder

    def _release(self, node: Node) -> None:
        """Gives up the node's claim, if it has one."""
        if node in self._claimed:
            self._claimed.remove(node)
            self._plan.if_online(partial(self._withdraw_claim, node))

    def _withdraw_claim(self, node: Node) -> None:
        """Delivers the node's run first, so that whoever claims the job next finds that run."""
        if node.journal and _is_undelivered(node):
            self._plan.store.delivered(node.journal)
        self._claims.release(_identity_key(node))

    def _start(self, node: Node) -> bool:
        def note_retry(spec: RunSpec) -> None:
            node.decision = Decision(Action.RESUME, "resumed after its worker was lost")
            node.journal = spec.journal

        spec = self._parents.spec_for(node)
        node.state, node.journal = State.RUNNING, spec.journal
        node.run_id = spec.run_id if spec.resumes else None
        node.log = self._parents.journal.folder / "logs" / f"{spec.name}.log"
        call = self._pool.start(node.job, spec, self._pruners.get(node), node.log, note_retry)
        self._calls[call] = node
        self._display.show(node)
        return True

    def _wait(self) -> None:
        """Waits briefly for the workers, and then handles what they have logged or returned."""
        done = wait(self._calls, _POLL_SECONDS, FIRST_COMPLETED).done
        if not self._calls:
            time.sleep(_POLL_SECONDS)
        for node in self._calls.values():
            node.read_journal()
        for call in done:
            node = self._calls.pop(call)
            try:
                if node.state is State.RUNNING:
                    call.result()
                    self._end_with_result(node)
                else:
                    node.inspection = call.result()
            except RopewayError as error:
                self._end_with_error(node, error)
            except Interrupted as error:
                if call.exception() is not error:  # the signal was for the leader, not the worker
                    raise
                self._end_with_error(node, error)
        for node in [x for x in self._claimed if x.has_ended and not _is_undelivered(x)]:
            self._release(node)
        self._display.refresh()

    def _end_with_result(self, node: Node) -> None:
        if self._plan.has_stages and node.journal:  # later stages read outputs from the store
            node.run = self._plan.store.delivered(node.journal)
        node.state = State.RAN
        self._display.show(node)

    def _end_with_error(self, node: Node, error: RopewayError | Interrupted) -> None:
        node.state = State.STOPPED if isinstance(error, Interrupted) else State.FAILED
        node.error = error
        self._display.show(node)

    def _end_without_running(self, node: Node, twin: Node | None = None) -> bool:
        if twin:
            node.end_as(twin)
        else:
            node.end_as_decided()
        if node.has_result:
            self._parents.link_reused(node)
        self._display.show(node)
        return True

    def _has_free_worker(self) -> bool:
        return len(self._calls) < self._pool.allotment.workers


def _is_undelivered(node: Node) -> bool:
    """Returns whether the node's run has records that have not reached the store yet."""
    return node.journal is not None and node.journal.pending_mark.exists()


def _identity_key(node: Node) -> str:
    assert node.inspection
    return digest(node.inspection.identity.tags)
