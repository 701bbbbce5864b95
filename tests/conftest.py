"""One small pipeline, built once by the real scripts, and helpers that run a script."""

import contextlib
import csv
import functools
import gzip
import importlib
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import zipfile
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest
import torch

import models
from aowkit import synthetic
from aowkit.logs import presets
from aowkit.nn.serving import Service

ROOT = Path(__file__).parent.parent
MODELS = ["bert4rec", "sasrec"]
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """The files with the longest tests go first, so that parallel workers finish together."""
    items.sort(key=lambda item: item.path.stem not in ("test_make", "test_project", "test_protect", "test_training"))


def run_script(script, *arguments):
    """Run a script's main in this process. Returns what it output; bad input raises."""
    output = io.StringIO()
    with mock.patch.object(sys, "argv", [script, *map(str, arguments)]), contextlib.redirect_stdout(output):
        importlib.import_module(script).main()
    return output.getvalue()


def run_process(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)


@functools.cache
def start_fork_server():
    """Only Linux forks safely after importing torch."""
    if sys.platform != "linux":
        return {}
    command = [sys.executable, str(ROOT / "tests/forking.py"), f"{tempfile.mkdtemp()}/socket"]
    start_fork_server.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    start_fork_server.process.stdout.readline()
    return {"LAUNCH": shlex.join([command[0], "-S", *command[1:]])}


def get_make_environment():
    kept = "PATH", "HOME", "LANG", "TMPDIR", "OMP_NUM_THREADS"
    return {name: value for name, value in os.environ.items() if name in kept} | start_fork_server()


def run_make(*arguments, cwd=ROOT, **environment):
    return run_process(
        "make", f"PYTHON={sys.executable}", *arguments, cwd=cwd, env=get_make_environment() | environment
    )


def list_made_files(result):
    assert result.returncode == 0, result.stderr
    return [Path(path).name for path in re.findall(r"^job \d+ of \d+: making (\S+)", result.stdout, re.MULTILINE)]


def copy_project(directory):
    skipped = shutil.ignore_patterns(".*", "out", "keys", "downloads", "results", "tests", "__pycache__")
    return shutil.copytree(ROOT, directory, ignore=skipped)


def hide_module(module, directory):
    """An environment in which importing `module` fails."""
    (directory / "hidden").mkdir(exist_ok=True)
    (directory / "hidden" / f"{module}.py").write_text(f"raise ModuleNotFoundError(name={module!r})")
    return os.environ | {"PYTHONPATH": str(directory / "hidden")}


def run_script_process(script, *arguments, **options):
    return run_process(sys.executable, ROOT / f"{script}.py", *arguments, **options)


def create_random_service(model_name="bert4rec", fast=True, items=50, max_len=12):
    torch.manual_seed(0)
    names = [str(item) for item in range(items)]
    summary = {"name": "test", "users": 100, "items": items, "interactions": 2000}
    config = models.Config(model_name, max_len, fast, embedding_norm=model_name == "bert4rec" and not fast)
    model = models.MODELS[model_name](config, torch.arange(items))
    for weights in model.blocks.parameters():
        weights.data += 0.1 * torch.randn_like(weights)  # so that attention matters
    return Service(model.eval(), names, torch.arange(items), summary)


def create_random_model(*arguments, **options):
    return create_random_service(*arguments, **options).model


def prepare_dataset(directory, histories, name="data"):
    lines = (f"user{number} {' '.join(map(str, history))}\n" for number, history in enumerate(histories))
    (directory / f"{name}.txt").write_text("".join(lines))
    run_script(
        "data", "prepare", directory / f"{name}.txt", "--format", "sequences", "--out", directory / f"{name}.npz"
    )
    return directory / f"{name}.npz"


def create_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def create_official_file(name, rows):
    """A preset's download, from rows of user, item, rating and time."""
    if name == "steam":
        line = "{{u'username': u'caf\\xe9 {}', u'text': u'a \"b\"', u'product_id': u'{}', u'date': u'{}'}}\n"
        days = (
            line.format(user, item, datetime.fromtimestamp(timestamp, UTC).date()) for user, item, _, timestamp in rows
        )
        return gzip.compress("".join(days).encode())
    text = io.StringIO()
    csv.writer(text).writerows([["userId", "movieId", "rating", "timestamp"]] * (name == "ml-20m") + rows)
    content = text.getvalue().replace(",", {"ml-100k": "\t", "ml-1m": "::"}.get(name, ","))
    member = presets.PRESETS[name].member
    return create_zip({member: content, "README": "words"}) if member else content.encode()


def have_same_weights(first, second):
    weights = [torch.load(path, weights_only=True)["weights"] for path in (first, second)]
    return all(torch.equal(weights[0][name], weights[1][name]) for name in weights[0])


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """data.npz, oracle.pt, and SCHEME.key and SCHEME.pt for paper, spread and grain."""
    directory = tmp_path_factory.mktemp("run")
    data, oracle = directory / "data.npz", directory / "oracle.pt"
    synthetic.generate_dataset(user_count=900, item_count=400).save(data)
    run_script("train", "--data", data, "--out", oracle)
    for scheme in ("paper", "spread"):
        key = directory / f"{scheme}.key"
        run_script("aow", "generate", "--oracle", oracle, "--scheme", scheme, "--seed", 0, "--out", key)
        run_script("train", "--data", data, "--init", oracle, "--watermark", key, "--out", directory / f"{scheme}.pt")
    run_script(
        "mark", "--model", oracle, "--key", directory / "grain.key", "--seed", 0, "--out", directory / "grain.pt"
    )
    return directory


@pytest.fixture
def start_server():
    """start_server(handle_request) starts a local server and returns its URL."""
    servers = []

    def start_http_server(handle_request, protocol="HTTP/1.0"):
        class Handler(BaseHTTPRequestHandler):
            protocol_version = protocol
            disable_nagle_algorithm = True

            def do_POST(self):
                self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                with contextlib.suppress(ConnectionError):
                    handle_request(self)

            do_GET = do_POST

            def respond(self, body=b"", status=200, **headers):
                self.send_response(status)
                for name, value in ({"Content_Length": len(body)} | headers).items():
                    self.send_header(name.replace("_", "-"), str(value))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01], daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start_http_server
    for server in servers:
        server.shutdown()
        server.server_close()
