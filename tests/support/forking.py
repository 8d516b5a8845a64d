"""Starts Python programs as forks of a server that has already imported the heavy libraries.

Most of a short command's time goes to imports. Inside `warm_starts()`, `subprocess` and
`multiprocessing` fork the server instead of starting a new interpreter. The result is a real
child of the caller, with its own arguments, environment, folder, files, signals and exit code.
It keeps a copy of the server, so the Pythons that it starts are forks too.

A command that a fork cannot imitate starts in the usual way, as all do on systems other than Linux.
This file is also the server's script, so it imports only the standard library.
"""

import atexit
import ctypes
import fcntl
import functools
import gc
import importlib
import inspect
import io
import json
import multiprocessing.util
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
import types
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

# An interpreter or a preloaded library reads these as it starts, so a fork would miss a change.
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "TZ", "JAX_", "FLAX_", "OMP_", "OPENBLAS_", "MPL")
_ROOT = Path(__file__).resolve().parents[2]
_FLAGS = ("-B", "-P")
_PR_SET_CHILD_SUBREAPER = 36
_MAX_REQUEST_BYTES, _MAX_FILES = 1 << 20, 64


@dataclass(frozen=True)
class Request:
    """A program to start, and what it inherits."""

    flags: list[str]
    arguments: list[str]  # a script, -c CODE or -m MODULE, and then the program's own
    environment: dict[str, str]
    folder: str
    descriptors: list[int]  # the number that each file sent with the request gets
    blocked_signals: list[int]
    group: int | None  # None for a session of its own


class Server:
    """The caller's end of a fork server, which must be one of the caller's children."""

    def __init__(self, pid, connection):
        self._pid, self._connection = pid, connection
        self._settings = _start_settings(os.environ)
        self._lock = threading.Lock()

    def start(self, command, files, environment=None, folder=None, new_session=False):
        """Returns the new child's process id, or None if it needs a new interpreter."""
        python, *arguments = map(os.fsdecode, command)
        environment = os.environ if environment is None else environment
        flags = []
        while arguments and arguments[0] in _FLAGS:
            flags.append(arguments.pop(0))
        is_program = arguments and (arguments[0] in ("-c", "-m") or arguments[0].endswith(".py"))
        is_alike = python == sys.executable and _start_settings(environment) == self._settings
        if not (is_program and is_alike):
            return None
        files = {0: 0, 1: 1, 2: 2} | files
        request = Request(
            flags,
            arguments,
            {name: os.fsdecode(value) for name, value in environment.items()},
            str(Path(folder or ".").absolute()),
            list(files),
            list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
            None if new_session else os.getpgrp(),
        )
        ours, theirs = socket.socketpair()
        with self._lock, _adopting_orphans(), ours:
            with theirs:
                message = json.dumps(asdict(request)).encode()
                socket.send_fds(self._connection, [message], [theirs.fileno(), *files.values()])
            if not (pid := ours.recv(32)):
                raise RuntimeError(f"The fork server could not start {arguments}.")
        return int(pid)

    def close(self):
        """Ends the server. The programs that it started go on."""
        self._connection.close()
        with suppress(ChildProcessError):
            os.waitpid(self._pid, 0)


def _start_settings(environment):
    names = [name for name in environment if name.startswith(_READ_AT_START)]
    return {name: environment[name] for name in names if name != "PYTHONPATH"}


@contextmanager
def _adopting_orphans():
    """The server forks twice and the middle process exits, which makes the program our child."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


@functools.cache
def _first_server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with theirs:
        pid = os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", __file__],
            environment,
            file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)],
        )
    server = Server(pid, ours)
    atexit.register(server.close)
    return server


@contextmanager
def warm_starts(server=None):
    """Makes the Python programs that this block starts forks of the server."""
    if sys.platform != "linux":
        yield
        return
    server = server or _first_server()
    execute, spawn = subprocess.Popen._execute_child, multiprocessing.util.spawnv_passfds

    def execute_or_fork(process, *values):
        given = inspect.signature(execute).bind(process, *values).arguments
        unusual = ("executable", "preexec_fn", "shell", "uid", "gid", "gids")
        is_usual = not any(given[name] for name in unusual) and given["process_group"] == -1
        if is_usual and isinstance(given["args"], list | tuple):
            streams = enumerate(given[end] for end in ("p2cread", "c2pwrite", "errwrite"))
            files = {number: file for number, file in streams if file != -1}
            files |= {file: file for file in given["pass_fds"]}
            process.pid = server.start(
                given["args"], files, given["env"], given["cwd"], given["start_new_session"]
            )
        if process.pid is None:
            execute(process, *values)
            return
        process._child_created = True
        ends = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        process._close_pipe_fds(*(given[end] for end in ends))

    def spawn_or_fork(path, command, files):
        return server.start(command, {file: file for file in files}) or spawn(path, command, files)

    subprocess.Popen._execute_child = execute_or_fork
    multiprocessing.util.spawnv_passfds = spawn_or_fork
    try:
        yield
    finally:
        subprocess.Popen._execute_child, multiprocessing.util.spawnv_passfds = execute, spawn


def _serve(connection):
    """Forks for each request until the caller hangs up. It returns only in those forks."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    while True:
        message, files, _, _ = socket.recv_fds(connection, _MAX_REQUEST_BYTES, _MAX_FILES)
        if not message:
            os._exit(0)
        if middle := os.fork():
            for file in files:
                os.close(file)
            os.waitpid(middle, 0)
            continue
        middle = os.getpid()
        if os.fork():
            os._exit(0)
        connection.close()
        while os.getppid() == middle:
            time.sleep(0.001)
        request = Request(**json.loads(message))
        _inherit(request, *files)
        return request


def _inherit(request, answer, *files):
    """Takes on what a new process would have from its parent, and tells the parent who we are."""
    # The files arrived under numbers that others among them may be meant to get.
    above = max(*request.descriptors, answer, *files) + 1
    received = answer, *files
    answer, *files = (fcntl.fcntl(file, fcntl.F_DUPFD, above) for file in received)
    for file in received:
        os.close(file)
    for number, file in zip(request.descriptors, files, strict=True):
        os.dup2(file, number)
        os.close(file)
    if request.group is None:
        os.setsid()
    else:
        os.setpgid(0, request.group)
    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.environment)
    signal.pthread_sigmask(signal.SIG_SETMASK, request.blocked_signals)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.write(answer, str(os.getpid()).encode())
    os.close(answer)


def _let_go_of(descriptors):
    """A server that held a program's pipes would keep their readers waiting."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in descriptors:
        if number <= 2:
            os.dup2(nothing, number)
        else:
            os.close(number)
    os.close(nothing)


def _open_streams():
    """The server's stream objects remember what kind of file they had."""
    unbuffered = bool(os.environ.get("PYTHONUNBUFFERED"))
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        old, mode = getattr(sys, name), "wb" if number else "rb"
        file = open(number, mode, 0 if number and unbuffered else -1, closefd=False)  # noqa: SIM115
        by_line = number == 2 or file.isatty()
        stream = io.TextIOWrapper(file, old.encoding, old.errors, "\n", by_line, unbuffered)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _run(request, preloaded):
    """Runs the program as the interpreter would."""
    first, *rest = request.arguments
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths = [str(Path(path).absolute()) for path in paths if path]
    own = [file.stem for path in (*paths, ".") for file in Path(path).glob("*.py")]
    is_hidden = preloaded.intersection(own)  # a library, behind a module of the test's own
    own_folder = {"-c": "", "-m": request.folder}.get(first, str(Path(first).resolve().parent))
    copies = [Path(folder, "ropeway").resolve() for folder in (own_folder, *paths)]
    if is_hidden or any(x.is_dir() and x != _ROOT / "ropeway" for x in copies):
        os.execv(sys.executable, [sys.executable, *request.flags, *request.arguments])
    if "-P" not in request.flags:
        paths.insert(0, own_folder)
    sys.path[:0] = paths
    importlib.invalidate_caches()
    multiprocessing.process.ORIGINAL_DIR = request.folder
    sys.modules["numpy"].random.seed()
    _open_streams()
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    if first == "-m":
        sys.argv = [first, *rest[1:]]
        runpy._run_module_as_main(rest[0])
        return
    if first == "-c":
        sys.argv, code = [first, *rest[1:]], compile(rest[0], "<string>", "exec")
    else:
        main.__file__ = str(Path(first).absolute())
        sys.argv, code = request.arguments, compile(Path(first).read_bytes(), first, "exec")
    exec(code, vars(main))


def _exit_after(program):
    """Ends as the interpreter would, but without unloading every module, which is slow."""
    code = 0
    try:
        program()
    except SystemExit as stop:
        code = stop.code or 0
        if not isinstance(code, int):
            print(code, file=sys.stderr)
            code = 1
    except BaseException:
        sys.excepthook(*sys.exc_info())
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


def _reap_before_exec(server):
    """The server would otherwise stay as a zombie among the new program's children."""
    execve = os.execve

    def close_and_exec(*arguments):
        server.close()
        execve(*arguments)

    os.execve = close_and_exec


def _main():
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    connection = socket.socket(fileno=os.dup(0))
    gc.disable()
    sys.path.insert(0, str(_ROOT))
    runpy.run_path(str(Path(__file__).with_name("preloading.py")))["preload"]()
    del sys.path[0]
    preloaded = {name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names
    gc.freeze()  # a collection in a fork would copy every page that it walks
    gc.enable()
    _let_go_of([0, 1, 2])
    while True:
        request = _serve(connection)
        # Now, before the program starts any thread, is the last moment at which a fork is safe.
        ours, connection = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if pid := os.fork():
            break
        ours.close()
        _let_go_of(request.descriptors)
    connection.close()
    server = Server(pid, ours)
    _reap_before_exec(server)
    with warm_starts(server):
        _exit_after(lambda: _run(request, preloaded))


if __name__ == "__main__":
    _main()
