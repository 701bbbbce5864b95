"""The record of a job's code, and file systems that lack locks, hard links or immediate visibility."""

import errno
import fcntl
import os
import sys

import pytest
from conftest import list_made_files, run_make

import aow
from aowkit import code_record, files

SOURCE = '''
"""A module."""
from settings import LIMIT, UNUSED_LIMIT
SCALE = 2
OTHER_SCALE = 3
REGISTRY = {}

class Model:
    causal = True
    def score(self):
        """A docstring."""
        return SCALE * LIMIT + len(REGISTRY)  # a comment
    def export(self):
        return OTHER_SCALE

def unused():
    return UNUSED_LIMIT

REGISTRY["unused"] = unused
'''


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("a comment", "another comment", []),
        ("A docstring", "Another docstring", []),
        ("A module", "Another module", []),
        ("OTHER_SCALE = 3", "OTHER_SCALE = 4", []),
        ("return OTHER_SCALE", "return 0", []),
        ("UNUSED_LIMIT = 6", "UNUSED_LIMIT = 7", []),
        ('["unused"]', '["renamed"]', []),
        ("SCALE * LIMIT", "LIMIT * SCALE", ["Model.score in model.py"]),
        ("SCALE = 2", "SCALE = 4", ["SCALE in model.py"]),
        ("LIMIT = 5", "LIMIT = 4", ["LIMIT in settings.py"]),
        ("causal = True", "causal = False", ["Model in model.py"]),
        ("def export", "def forward", ["Model in model.py"]),
    ],
)
def test_code_record_finds_only_changes_to_used_definitions(old, new, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(code_record, "ROOT", tmp_path)
    sources = {"model.py": SOURCE, "settings.py": "LIMIT = 5\nUNUSED_LIMIT = 6\n"}
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    executed = {"model.py": ["Model.score"], "settings.py": []}
    hashes = code_record.hash_used_definitions(executed)
    record = {name: {"sha256": "", "executed": executed[name], "hashes": hashes[name]} for name in sources}
    assert any(old in source for source in sources.values())
    for name, source in sources.items():
        (tmp_path / name).write_text(source.replace(old, new))
    assert code_record.find_changes(record) == expected


def test_make_waits_for_a_file_that_appears_late(tmp_path):
    (tmp_path / "launch").write_text(
        '"$@"; target=$5; mv "$target" "$target.late"; (sleep 1; mv "$target.late" "$target") > /dev/null 2>&1 &'
    )
    variables = "table1", f"OUT={tmp_path}", f"LAUNCH=sh {tmp_path}/launch"
    assert list_made_files(run_make(*variables)) == ["data.npz", "table1.csv"]
    assert list_made_files(run_make(*variables)) == []


def test_lock_error_names_the_file_system(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", fail)
    with pytest.raises(ValueError, match=r"\.lock cannot be locked.*supports flock"), files.lock_directory(tmp_path):
        pass


def test_key_is_saved_without_hard_links(run, tmp_path, monkeypatch):
    monkeypatch.delattr(os, "link")
    key = aow.Key.load(run / "paper.key")
    key.save(tmp_path / "copy.key")
    assert aow.Key.load(tmp_path / "copy.key") == key


@pytest.mark.skipif(sys.platform != "linux", reason="needs nproc")
def test_job_count_ignores_omp_num_threads(tmp_path):
    result = run_make("-n", "table1", f"OUT={tmp_path}", OMP_NUM_THREADS="77", CUDA_VISIBLE_DEVICES="")
    assert f" -j{len(os.sched_getaffinity(0))} " in result.stdout


def test_job_count_follows_rocm_gpus(tmp_path):
    lines = "".join(f"echo 'GPU[{index}] : {field}'\n" for index in range(3) for field in ("Name", "ID"))
    for name, script in {"rocm-smi": lines, "nvidia-smi": "exit 1", "amd-smi": "exit 1"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    assert " -j12 " in run_make("-n", "table1", f"OUT={tmp_path}", PATH=path).stdout
    assert " -j8 " in run_make("-n", "table1", f"OUT={tmp_path}", PATH=path, HIP_VISIBLE_DEVICES="0,2").stdout
