# Runs the Ascend code path without an NPU: the same worker processes (ranks), with portable operators, on MindSpore's CPU back end.
_target_: ropeway.devices.ascend.target.mindspore_cpu
python: null  # a Python interpreter that has MindSpore; null looks in .venv-mindspore and on PATH
mode: graph  # graph compiles the step; eager runs it op by op
jit_level: O0  # MindSpore's optimisation level; O1 also fuses small operators, and is experimental
timeout: 600  # seconds that a rank may take to run one chunk of steps
compile_timeout: 7200  # seconds that a rank may take to start and compile a step
