"""The one scheduler: it turns a command into a graph of jobs, decides what must run, and runs it.

A single run, a pipeline, a sweep and a sweep of pipelines differ only in the graph's shape. Read
`command` first, and then `graph`, `planning` and `scheduler`. They use these words:

- A *job* is one checked config, which runs one stage as one tracked run. The config of a pipeline
  of stages holds a job for each stage.
- A *trial* is one point of a sweep. A command without a sweep has one trial.
- A *node* is one stage of one trial in the graph: a job, with its decision, state and result.
- The *leader* is the command's own process, which plans the graph and hands out its jobs.
- A *worker* is a process that runs jobs for the leader, and answers its questions about them.
- A *claim* is a tag in the store by which a command reserves a job, so that no other command runs
  the same job at the same time.
- A *parent* is a tracked run that groups other runs. A sweep has one, and so has each trial of a
  pipeline of stages.

A leader that has workers never starts JAX. This package may import `stages` and the layers below
it, but neither `comparison` nor `cli`.
"""
