"""Turns what an earlier release stored into today's form, at the moment that it is opened.

No other code knows that there was an earlier release. `runs` upgrades configs, params and metrics,
`weights` upgrades weights files, `checkpoints` reads those of Orbax, and `caches` names old cache
files. The store is never rewritten.

Journals need no upgrade, as each format has only added records and optional fields. Served models
and ONNX files carry all that reads them, and Ropeway never reads its reports back.

This package works on plain values, and may import only `conf`.
"""
