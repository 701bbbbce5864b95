"""An adapter for a service that --url cannot query. Copy it and change it to fit; it reads its address from SERVICE.

    export SERVICE=http://127.0.0.1:8080/v2/models/rec
    python verify.py --key owner.key --suspect examples/adapters.py:kserve_v2

verify.py paces and retries the calls and keeps the transcript. It reads an HTTPError's status as it does for --url.
"""

import json
import os
import urllib.request
from typing import Any

TIMEOUT = 10  # seconds
SERVICE = os.environ.get("SERVICE", "http://127.0.0.1:8080")


def send_request(path: str, body: Any = None) -> Any:
    """A GET request, or with a body a POST."""
    content = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(SERVICE + path, content, {"Content-Type": "application/json"})
    if "API_KEY" in os.environ:
        request.add_unredirected_header("X-API-Key", os.environ["API_KEY"])
    with urllib.request.urlopen(request, timeout=TIMEOUT) as response:
        return json.load(response)


def kserve_v2(history: list[str]) -> list[str]:
    """The Open Inference Protocol, whose tensors state their shape."""
    tensor = {"name": "history", "shape": [1, len(history)], "datatype": "BYTES", "data": history}
    return list(send_request("/infer", {"inputs": [tensor]})["outputs"][0]["data"])
