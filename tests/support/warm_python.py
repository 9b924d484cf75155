"""A stand-in for the ``python`` command whose processes have torch imported already, which saves seconds each.

The command hands its arguments, environment, folder and streams to a server, which forks. The child then does what
Python does: it imports ``sitecustomize``, runs the script as ``__main__`` and shuts down. The command passes on
SIGTERM, and ends as the child did.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import types
from pathlib import Path

PRELOADED = ("torch", "torch._dynamo", "torch._inductor.config", "torch.distributed.nn")


@contextlib.contextmanager
def warm_python(variables, modules=()):
    """Yield the command's words. ``variables`` are those that a process needs from its very start.

    ``modules`` are imported beforehand too.
    """
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen()
        words = [sys.executable, "-I", __file__, "--serve", *modules]
        with subprocess.Popen(words, stdin=listener, env=os.environ | variables) as server:
            try:
                yield [sys.executable, "-IS", __file__, address]
            finally:
                server.kill()


def _ask(address, *arguments):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"!"], [0, 1, 2])
        server.sendall(json.dumps([arguments, dict(os.environ), str(Path.cwd())]).encode() + b"\n")
        replies = server.makefile()
        pid = int(replies.readline())
        signal.signal(signal.SIGTERM, lambda number, _: os.kill(pid, number))
        status = int(replies.readline())
    if status < 0:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def _serve():
    """Return only in a child, with its request."""
    for name in (*PRELOADED, *sys.argv[2:]):
        importlib.import_module(name)
    gc.freeze()  # Or each child would spend a second on collecting torch.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(fileno=os.dup(0))
    while True:
        client, _ = listener.accept()
        if os.fork() == 0:
            break
        client.close()
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, *_ = socket.recv_fds(client, 1, 3)
    request = json.loads(client.makefile().readline())
    if pid := os.fork():
        client.sendall(b"%d\n" % pid)
        client.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    client.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    return request


def _run(arguments, environment, folder):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.argv[:], sys.path[:0] = arguments, environment["PYTHONPATH"].split(os.pathsep)
    sys.modules.pop("sitecustomize", None)
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = arguments[0]
    exec(compile(Path(arguments[0]).read_text(), arguments[0], "exec"), vars(main))


if __name__ == "__main__":
    _run(*_serve()) if sys.argv[1] == "--serve" else _ask(*sys.argv[1:])
