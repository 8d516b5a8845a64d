# Every combination of the swept values.
_target_: ropeway.pipelines.sweeps.search.Grid
