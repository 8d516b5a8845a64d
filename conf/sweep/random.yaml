_target_: ropeway.pipelines.scheduling.search.study.Study
sampler: random
trials: 20
seed: 0  # of the search, not of its trials
prune: true  # stop a trial whose validation score falls behind the median
startup_trials: 5  # that finish before any is pruned, and before TPE uses the results
warmup_validations: 1  # that each trial has before it can be pruned
