"""Two real processes on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile

from tests import toy_run

SECONDS_AT_MOST = 600


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def run(script, *arguments, devices=1, hosts=(0, 1), awaited=(0, 1)):
    """Runs `script` on each host, with `INDEX`, `ADDRESS` and the `FLAGS` that join them already defined.

    Returns the results of the `awaited` hosts. No process outlives the call.
    """
    address = free_address()
    environment = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    with contextlib.ExitStack() as stack:
        started = {}
        for index in hosts:
            settings = {"coordinator": address, "count": 2, "index": index}
            flags = [f"--config.hosts.{key}={value}" for key, value in settings.items()]
            head = f"INDEX, ADDRESS, FLAGS = {index, address, flags!r}\n"
            out, err = (stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2))
            line = [sys.executable, "-c", head + script, *map(str, arguments)]
            process = subprocess.Popen(line, cwd=toy_run.ROOT, env=environment, stdout=out, stderr=err)
            stack.callback(process.wait)
            stack.callback(process.kill)
            started[index] = process, out, err
        return [_result(*started[index]) for index in awaited]


def command(*arguments, before="", **options):
    """Carries out a command line on both hosts, which first run the Python in `before`."""
    return run(f"{before}\nimport sys, mlm.cli\nsys.argv += FLAGS\nmlm.cli.main()", *arguments, **options)


def _result(process, *streams):
    status = process.wait(SECONDS_AT_MOST)
    for stream in streams:
        stream.seek(0)
    return toy_run.Result(status, *(stream.read() for stream in streams))
