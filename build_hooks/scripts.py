"""Put the top-level scripts into the wheel, under aowkit/scripts/."""

import sys
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ScriptsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sys.path.insert(0, self.root)
        from aowkit.command import SCRIPT_LIBRARIES, SCRIPTS  # a glob would also ship a user's own files

        for name in {*SCRIPTS, *SCRIPT_LIBRARIES} - {"aow"}:
            build_data["force_include"][f"{name}.py"] = f"aowkit/scripts/{name}.py"
