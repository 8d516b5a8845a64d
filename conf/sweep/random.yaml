_target_: ropeway.pipelines.scheduling.search.study.Study
sampler: random  # random, or tpe (Optuna's tree-structured Parzen estimator)
trials: 20  # the number of distinct points to try
seed: 0  # seeds the search, not the trials' training
prune: true  # stop a trial whose validation score falls behind the median of the finished trials
startup_trials: 5  # trials that must finish before pruning starts, and before TPE uses the results
warmup_validations: 1  # how many validations a trial completes with no risk of being pruned
