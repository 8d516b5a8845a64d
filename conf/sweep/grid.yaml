# Every combination of the swept values.
_target_: ropeway.pipelines.scheduling.search.grid.Grid
