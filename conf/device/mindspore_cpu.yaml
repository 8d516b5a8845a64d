# A rehearsal for Ascend: the same program and ranks, on MindSpore's CPU back end.
_target_: ropeway.devices.ascend.target.mindspore_cpu
python: null  # a Python with MindSpore; null looks in .venv-mindspore, then on PATH
mode: graph  # or eager, op by op
timeout: 600  # seconds that a rank may take to start, to compile, or over one chunk of steps
