"""A LAUNCH for the tests' hundreds of tiny jobs, which forks each from a process that has already imported torch.

python forking.py SOCKET                         serves, until its standard input ends
python forking.py SOCKET PYTHON -m MODULE ...    runs a job there
"""

import json
import os
import socket
import sys

STREAMS = [0, 1, 2]


def run_job(client):
    import runpy

    import pytest

    message, streams, _, _ = socket.recv_fds(client, 2**17, len(STREAMS))
    for number, stream in zip(STREAMS, streams, strict=True):
        os.dup2(stream, number)
    directory, (_, *sys.argv) = json.loads(message)  # without -m
    os.chdir(directory)
    sys.path[0] = directory
    with pytest.raises(SystemExit) as stop:
        runpy.run_module(sys.argv[0], run_name="__main__")
    client.send(bytes([stop.value.code or 0]))


def serve_jobs(server):
    import select
    import signal

    import pytest  # noqa: F401
    import torch.optim.adamw  # noqa: F401
    import tqdm  # noqa: F401

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while select.select([server, sys.stdin], [], [])[0] == [server]:
        client, _ = server.accept()
        if os.fork() == 0:
            try:
                run_job(client)
            finally:
                os._exit(0)
        client.close()


if __name__ == "__main__":
    connection = socket.socket(socket.AF_UNIX)
    if len(sys.argv) == 2:
        connection.bind(sys.argv[1])
        connection.listen()
        print(flush=True)
        serve_jobs(connection)
    else:
        connection.connect(sys.argv[1])
        socket.send_fds(connection, [json.dumps([os.getcwd(), sys.argv[3:]]).encode()], STREAMS)
        sys.exit((connection.recv(1) or b"\1")[0])
