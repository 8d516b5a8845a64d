# A rehearsal for Ascend: the same ranks, with portable operators, on MindSpore's CPU back end.
_target_: ropeway.devices.ascend.target.mindspore_cpu
python: null  # a Python with MindSpore; null looks in .venv-mindspore and on PATH
mode: graph  # or eager, op by op
jit_level: O0  # O1 also fuses small operators, and is experimental in MindSpore
timeout: 600  # seconds that a rank may take over one chunk of steps
compile_timeout: 7200  # seconds that a rank may take to start and compile a step
