"""What is being learnt. Start with `task`, the interface; `regression` is a short example of it.

Each built-in task has a module of its name, and `auto` chooses among them. They share `built_in`,
`metrics`, `calibration` and the pictures in `reports`. `decoding` runs a language model token by
token.

It may import `data`, `models` and the settings' types, and nothing of training or tracking.
"""
