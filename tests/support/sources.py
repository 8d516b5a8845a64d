"""Splitting a `Source` that a test has made, as a run would."""

from ropeway.pipelines.data import splitting
from ropeway.pipelines.data.readers.sources.checks import check_source


def split_source(source, **settings):
    return splitting.split_source(check_source(source, "unchanged"), **settings)
