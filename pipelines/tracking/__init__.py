"""The recording of runs, and the reading of stored ones.

Training never waits for MLflow: a run writes to disk, and another process sends that on. The terms:

- The *store* is the MLflow database or server that `tracking.uri` names.
- A *journal* is an append-only file of records (params, tags, metrics, artifacts) in the run's own
  folder. A resumed run writes a new journal, which becomes the run's *owner*.
- *Delivery* copies a journal's records into the store, and is safe to repeat. A *receipt* beside
  the journal says how far delivery has come. The journal is *pending* until its run has ended and
  delivery has caught up.
- The *courier* is the background process that delivers pending journals while a command works.
- A *claim* is a tag with which a command reserves a job, so that other commands that use the same
  store do not run that job at the same time.

Start with `run.py` for writing, and with `store.py` for reading.

    Writing     run, journal, liveness; attachment and shards for a job on several hosts
    Delivering  courier, delivery, artifacts
    Reading     store, stored, queries, sweeps, registry, trust
    Opening     connection, client, sqlite, relocation, ui
    Judging     goal says which run is better, and identity which runs are the same
    Cleaning    surplus, named_paths

`provenance` records what a run was made from, and tells whether any of that has changed since.

This is the only package that may import MLflow, which it does only when needed. It may import
`conf`, `migrations`, `reports` and `system`, and knows nothing of training or devices.
"""
