"""Serve an exported model with KServe, on the loopback address. It needs torch and kserve, and nothing of this project.

examples/run.sh kserve ml-100k.txt
"""

import argparse
import json
from typing import Any

import kserve
import torch
import uvicorn
from fastapi import FastAPI
from kserve.protocol.dataplane import DataPlane
from kserve.protocol.model_repository_extension import ModelRepositoryExtension
from kserve.protocol.rest.v1_endpoints import register_v1_endpoints
from kserve.protocol.rest.v2_endpoints import register_v2_endpoints


class Recommender(kserve.Model):
    def __init__(self, path: str) -> None:
        super().__init__("rec")
        extra = {"items.json": ""}
        self.program = torch.export.load(path, extra_files=extra).module()
        self.items = json.loads(extra["items.json"])
        self.index = {item: row for row, item in enumerate(self.items)}
        self.ready = True

    def recommend(self, history: list[Any]) -> list[str]:
        (best,) = self.program(torch.tensor([[-1, *(self.index.get(str(item), -1) for item in history)]])).tolist()
        return [self.items[item] for item in best if item >= 0]

    def predict(self, payload: Any, headers: Any = None, response_headers: Any = None) -> Any:
        if not isinstance(payload, kserve.InferRequest):  # protocol v1
            return {"predictions": [self.recommend(history) for history in payload["instances"]]}
        items = self.recommend(payload.inputs[0].data)
        output = kserve.InferOutput("items", [1, len(items)], "BYTES", items)
        return kserve.InferResponse(payload.id or "1", self.name, [output])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="what `models.py export` wrote")
    parser.add_argument("--port", type=int, default=8080)
    args = parser.parse_args()
    # kserve.ModelServer would listen on every address, so its endpoints are served here on the loopback one alone.
    models, app = kserve.ModelRepository(), FastAPI()
    models.update(Recommender(args.program))
    for register in register_v1_endpoints, register_v2_endpoints:
        register(app, DataPlane(models), ModelRepositoryExtension(models))
    uvicorn.run(app, host="127.0.0.1", port=args.port, log_level="warning")


if __name__ == "__main__":
    main()
