"""A command's points and their jobs, which are composed without a worker or the store."""

from collections.abc import Callable, Sequence

from ropeway.conf.build import build
from ropeway.conf.job import Job
from ropeway.conf.nested import is_within
from ropeway.conf.overrides import first_point, key_of
from ropeway.conf.overrides import is_sweep as sweeps
from ropeway.errors import RopewayError, UserError
from ropeway.pipelines.scheduling.graph import Point
from ropeway.pipelines.scheduling.search.grid import Grid, Search

_ONE_FOR_THE_SWEEP = ("tracking", "sweep", "launcher", "train.monitor", "pipeline.dry_run", "debug")


class Space:
    """A command's fixed and swept overrides, its search, and the job for each point."""

    def __init__(
        self,
        compose: Callable[[Sequence[str]], Job],
        overrides: Sequence[str],
        is_sweep: bool = True,
    ) -> None:
        self.is_sweep = is_sweep
        self.compose, self.overrides = compose, overrides
        self.fixed = [line for line in self.overrides if not sweeps(line)]
        self.swept = [key_of(line) for line in self.overrides if sweeps(line)]
        for key in self.swept:
            if is_within(key, *_ONE_FOR_THE_SWEEP):
                raise UserError(f"{key} holds for the whole sweep. Give it one value.")
        first = self.compose(first_point(self.overrides))
        self.config, self.choices = first.config, first.choices  # for the settings all trials share
        self.search: Search = (
            build(self.config.sweep, "sweep", overrides=overrides) if is_sweep else Grid([])
        )
        self.known = {point: self.job(point) for point in self.search.known}

    @classmethod
    def of_one(cls, job: Job) -> "Space":
        """Returns the space of a command without a sweep, whose only point is empty."""
        return cls(lambda _: job, [], is_sweep=False)

    def job(self, point: Point) -> Job:
        """Composes the job at a point."""
        try:
            return self.compose([*self.fixed, *point])
        except UserError as error:
            raise in_trial(point, error) from error


def in_trial(point: Point, error: RopewayError) -> RopewayError:
    """Returns the error with the trial's overrides named in its message."""
    return error.within(f"trial with {' '.join(point)}") if point else error
