"""Confines itself as a worker would, tries each statement, and prints what became of it. Imports no torch."""

import ctypes
import json
import multiprocessing.synchronize
import os
import subprocess  # noqa: F401 (the statements use it)
import sys
from pathlib import Path

import py_landlock.landlock

from kaudit.auditor.sandbox import confinement, mounts

given = json.loads(sys.argv[1])
if given.get("abi"):
    py_landlock.landlock.get_abi_version = lambda: given["abi"]
if given.get("no_namespace"):
    mounts._enter_namespace = lambda _: False
multiprocessing.Lock()  # Another user may not be able to import what it needs.
if given.get("user"):
    os.setgid(given["user"])
    os.setuid(given["user"])
    ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # PR_SET_DUMPABLE, as a process that this user had started would be.
os.chdir(given["folder"])
readable = map(Path, given.get("readable", ()))
outcomes = confinement.confine(readable, [Path(given["folder"])], None, building=given.get("building", False))
for name, statement in given["statements"].items():
    try:
        exec(statement)
        outcomes[name] = "done"
    except Exception as error:
        outcomes[name] = type(error).__name__
sys.stdout.write(json.dumps(outcomes))
