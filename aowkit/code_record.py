"""A record of the code that a process has used, to tell later whether an edit could change its result.

A function counts if it ran. Any other statement counts if code that counts refers to a name that it defines. Comments,
docstrings and formatting never count.
"""

import ast
import atexit
import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any, TypedDict

from aowkit import files, plugins

PACKAGE = Path(__file__).resolve().parent
ROOT = PACKAGE.parent
BOOKKEEPING_FILES = (
    PACKAGE / "code_record.py",
    PACKAGE / "jobs.py",
    PACKAGE / "job_progress.py",
    PACKAGE / "plugins.py",
)  # they change no result
MONITORING_TOOL_ID = 4  # Python reserves 0, 1, 2 and 5 for debuggers, coverage, profilers and optimizers
HASH_LENGTH = 16  # hexadecimal digits

executed_functions: dict[str, set[str]] = defaultdict(set)  # qualified names, by file name


class FileRecord(TypedDict):
    sha256: str
    executed: list[str] | None  # None stands for every function
    hashes: dict[str, str]  # of each definition that counts


Record = dict[str, FileRecord]  # by path, relative to ROOT


@dataclass(frozen=True)
class Definition:
    name: str
    node: ast.stmt
    functions: frozenset[str] = frozenset()  # it counts if one of these ran
    symbols: frozenset[str] = frozenset()  # or if code that counts refers to one of these. With neither, it always does


def start_tracing() -> None:
    """Record each function's first call, which costs nothing afterwards. Python 3.11 cannot, so there all count."""
    monitoring: Any = getattr(sys, "monitoring", None)
    if monitoring is None or monitoring.get_tool(MONITORING_TOOL_ID):
        return

    def record_call(code: CodeType, offset: int) -> object:
        executed_functions[code.co_filename].add(code.co_qualname.partition(".<locals>")[0])
        return monitoring.DISABLE

    monitoring.use_tool_id(MONITORING_TOOL_ID, __name__)
    monitoring.register_callback(MONITORING_TOOL_ID, monitoring.events.PY_START, record_call)
    monitoring.set_events(MONITORING_TOOL_ID, monitoring.events.PY_START)
    atexit.register(monitoring.set_events, MONITORING_TOOL_ID, 0)  # before this module's globals are cleared


def is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def get_assigned_symbols(node: ast.stmt) -> set[str]:
    match node:
        case ast.Assign(targets=[ast.Subscript()], value=ast.Name(id=name)):  # a registration, as MODELS["a"] = A
            return {name}
        case ast.Assign(targets=targets):
            return {child.id for target in targets for child in ast.walk(target) if isinstance(child, ast.Name)}
        case ast.AnnAssign(target=ast.Name(id=name)) | ast.AugAssign(target=ast.Name(id=name)):
            return {name}
    return set()


def iter_definitions(statements: list[ast.stmt], prefix: str = "") -> Iterator[Definition]:
    for node in statements:
        if isinstance(node, ast.FunctionDef):
            yield Definition(prefix + node.name, node, functions=frozenset([prefix + node.name]))
        elif isinstance(node, ast.ClassDef):
            name = prefix + node.name
            methods = [member for member in node.body if isinstance(member, ast.FunctionDef)]
            yield from iter_definitions([*methods], f"{name}.")
            # The methods' names stay in the class, because a new one may override an inherited one.
            node.body = [member for member in node.body if member not in methods and not is_docstring(member)]
            node.body += [ast.Expr(ast.Constant(method.name)) for method in methods]
            functions = frozenset(f"{name}.{method.name}" for method in methods)
            yield Definition(name, node, functions, frozenset([node.name] if methods else []))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                symbol = (alias.asname or alias.name).partition(".")[0]
                source = ast.Constant(f"{getattr(node, 'module', '')} {alias.name}")
                yield Definition(f"import {symbol}", ast.Expr(source), symbols=frozenset([symbol]))
        elif not is_docstring(node):
            symbols = get_assigned_symbols(node)
            yield Definition(", ".join(sorted(symbols)) or "a statement", node, symbols=frozenset(symbols))


def hash_used_definitions(executed_by_path: dict[str, list[str] | None]) -> dict[str, dict[str, str]]:
    """For each file, the hash of each definition that counts, given the functions that ran."""
    pending = [
        (path, definition)
        for path in executed_by_path
        for definition in iter_definitions(ast.parse((ROOT / path).read_bytes(), path).body)
    ]
    hashes: dict[str, dict[str, str]] = {path: {} for path in executed_by_path}
    local_references: dict[str, set[str]] = defaultdict(set)  # names, which stay in their file unless imported
    shared_references: set[str] = set()  # attributes and imported names, which may lead to any file

    def is_used(path: str, definition: Definition) -> bool:
        executed = executed_by_path[path]
        if definition.functions and (executed is None or not definition.functions.isdisjoint(executed)):
            return True
        if not definition.functions and not definition.symbols:
            return True
        is_shared = not definition.name.startswith("import ") and bool(definition.symbols & shared_references)
        return is_shared or bool(definition.symbols & local_references[path])

    while used := [entry for entry in pending if is_used(*entry)]:
        pending = [entry for entry in pending if not is_used(*entry)]
        for path, definition in used:
            for node in ast.walk(definition.node):
                if isinstance(node, ast.FunctionDef):
                    node.body = [statement for statement in node.body if not is_docstring(statement)]
                elif isinstance(node, ast.Name):
                    local_references[path].add(node.id)
                elif isinstance(node, ast.Attribute):
                    shared_references.add(node.attr)
                elif isinstance(node, ast.Constant) and definition.name.startswith("import "):
                    shared_references.add(str(node.value).rpartition(" ")[2])
            text = hashes[path].get(definition.name, "") + ast.unparse(definition.node)
            hashes[path][definition.name] = hashlib.sha256(text.encode()).hexdigest()[:HASH_LENGTH]
    return hashes


def is_project_file(filename: str) -> bool:
    path = os.path.abspath(filename)
    directories = {str(ROOT), *map(os.path.dirname, plugins.loaded_paths)}
    is_inside = os.path.dirname(path) in directories or path.startswith(f"{PACKAGE}{os.sep}")
    return is_inside and path.endswith(".py") and os.path.isfile(path)  # generated code has made-up file names


def create_record() -> Record:
    """The code that this process has imported and run so far."""
    traced = dict(executed_functions)
    imported = [vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
    executed_by_path: dict[str, list[str] | None] = {}
    for filename in {*traced, *filter(None, imported)}:
        if is_project_file(filename):
            path = os.path.relpath(filename, ROOT)
            executed = sorted({*traced.get(filename, ()), *(executed_by_path.get(path) or ())})
            executed_by_path[path] = executed if traced else None
    for bookkeeping_file in BOOKKEEPING_FILES:
        executed_by_path.pop(os.path.relpath(bookkeeping_file, ROOT), None)
    hashes = hash_used_definitions(executed_by_path)
    return {
        path: FileRecord(sha256=files.hash_path(ROOT / path), executed=executed, hashes=hashes[path])
        for path, executed in sorted(executed_by_path.items())
    }


def find_changes(record: Record) -> list[str]:
    """The definitions that now differ from `record`, each as "fit in train.py"."""
    existing = {path: entry for path, entry in record.items() if (ROOT / path).exists()}
    if len(existing) == len(record) and all(files.hash_path(ROOT / path) == record[path]["sha256"] for path in record):
        return []
    current_hashes = hash_used_definitions({path: entry["executed"] for path, entry in existing.items()})
    changes = []
    for path, entry in record.items():
        differences = entry["hashes"].items() ^ current_hashes.get(path, {}).items()
        changes += [f"{name} in {path}" for name in sorted({name for name, _ in differences})]
    return changes
