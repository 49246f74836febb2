"""An interpreter that imports gapscope once, and runs each command in a fork of itself.

A command gets a process of its own, as from a shell, without the seconds of importing torch. Two
things that have their own tests are left out for speed: a sweep's runs take turns in the command's
process instead of starting workers, and the default figures are drawn only on request.
"""

import gc
import importlib
import json
import os
import pkgutil
import runpy
import subprocess
import sys
import tempfile
import types
from pathlib import Path

# What the libraries import only on first use.
LATE_IMPORTS = (
    "matplotlib.backends.backend_agg",
    "matplotlib.backends.backend_pdf",
    "pyarrow.parquet",
    "scipy.stats",
    "sklearn.datasets",
    "torch._dynamo",
)


class WarmInterpreter:
    def __init__(self):
        self.server = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"OMP_NUM_THREADS": "1"},  # a pool of threads does not survive a fork
        )

    def run(self, words, figures=False):
        """Run `gapscope ...`, `python FILE` or `python -c CODE` in this folder and environment."""
        with tempfile.TemporaryDirectory() as folder:
            streams = [Path(folder, name) for name in ("stdout", "stderr")]
            request = [words, figures, str(Path.cwd()), dict(os.environ), list(map(str, streams))]
            print(json.dumps(request), file=self.server.stdin, flush=True)
            status = int(self.server.stdout.readline())
            printed = [stream.read_text(encoding="utf-8") for stream in streams]
        return subprocess.CompletedProcess(words, status, *printed)

    def close(self):
        self.server.communicate()


def _serve():
    """Answer each request on the standard input with an exit status."""
    for package in ("gapscope.analysis", "gapscope.pipeline"):
        folders = importlib.import_module(package).__path__
        for module in pkgutil.walk_packages(folders, f"{package}."):
            importlib.import_module(module.name)
    for name in LATE_IMPORTS:
        importlib.import_module(name)
    gc.freeze()
    for line in sys.stdin:
        if not (child := os.fork()):
            status = _execute(*json.loads(line))
            sys.stdout.flush()
            os._exit(status)  # unloading torch would take longer than many commands
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


def _execute(words, figures, folder, environment, streams):
    from gapscope.pipeline import cli
    from gapscope.pipeline.launch import local
    from gapscope.pipeline.reporting import figures as drawing

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    local._stay_in_process = lambda jobs: True
    if not figures:
        drawing._charts = lambda *arguments: []
    if words[0] == "gapscope":
        return cli.main(words[1:])
    sys.argv = words[1:]
    sys.path.insert(0, folder)
    if words[1] == "-c":
        script = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(words[2], vars(script))
    else:
        runpy.run_path(words[1], run_name="__main__")
    return 0


if __name__ == "__main__":
    _serve()
