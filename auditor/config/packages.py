"""What a project's packaging files say: where its packages lie, and its name and version. Nothing is executed."""

import ast
import configparser
import os
import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from kaudit.auditor.files.reading import parse_python

PACKAGING_FILES = ("pyproject.toml", "setup.cfg", "setup.py")
_CUSTOMARY_FOLDERS = ("src", "python")
_LARGEST_FILE = 1 << 20
_VERSION = r"v?\d[\w.+!-]*"


@dataclass(frozen=True)
class PythonProject:
    name: str | None
    version: str | None
    roots: tuple[str, ...]
    """The folders that an install would import from, relative to the project's own, which is not among them."""


def read_project(folder: Path) -> PythonProject:
    """A file that is malformed, or that computes a value, declares nothing."""
    if not any((folder / name).exists() for name in (*PACKAGING_FILES, *_CUSTOMARY_FOLDERS)):
        return PythonProject(None, None, ())
    toml, ini, call = _pyproject(folder), _setup_cfg(folder), _setup_arguments(folder)
    tool = _at(toml, "tool")
    declared = [
        _at(tool, "setuptools", "package-dir", ""),
        *_items(_at(tool, "setuptools", "packages", "find", "where")),
        *(_at(each, "from") for each in _items(_at(tool, "poetry", "packages"))),
        *map(_parent, _items(_at(tool, "hatch", "build", "targets", "wheel", "packages"))),
        *map(_parent, _items(_at(tool, "scikit-build", "wheel", "packages"))),
        _at(tool, "maturin", "python-source"),
        _at(tool, "pdm", "build", "package-dir"),
        _at(tool, "uv", "build-backend", "module-root"),
        *re.findall(r"^\s*=\s*(\S+)", ini.get("options", "package_dir", fallback=""), re.MULTILINE),
        _at(call, "package_dir", ""),
    ]
    is_project = any((folder / name).is_file() for name in PACKAGING_FILES)
    customary = [name for name in _CUSTOMARY_FOLDERS if _is_import_root(folder / name, is_project)]
    inside = (os.path.normpath(str(each)) for each in (*declared, *customary) if _inside(folder, each))
    roots = tuple(dict.fromkeys(each for each in inside if each != "." and (folder / each).is_dir()))

    def field(key: str, pattern: str) -> str | None:
        stated = (_at(toml, "project", key), _at(tool, "poetry", key), ini.get("metadata", key, fallback=None))
        values = (*stated, call.get(key))
        return next((each for each in values if isinstance(each, str) and re.fullmatch(pattern, each)), None)

    name = field("name", r"[\w.-]+")
    return PythonProject(name, field("version", _VERSION) or _dynamic_version(folder, roots, name, tool), roots)


def _is_import_root(folder: Path, in_project: bool) -> bool:
    """A `src` with `__init__.py` is itself a package. Without packaging files, only a package in it is a sign."""
    return not (folder / "__init__.py").exists() and (in_project or any(folder.glob("*/__init__.py")))


def _dynamic_version(folder: Path, roots: tuple[str, ...], name: str | None, tool: Any) -> str | None:
    dynamic = _at(tool, "setuptools", "dynamic", "version")
    modules = [str(_at(dynamic, "attr") or "").rpartition(".")[0], (name or "").replace("-", "_")]
    endings = (".py", "/__init__.py", "/version.py", "/_version.py")
    stems = (f"{root}/{module.replace('.', '/')}" for module in modules if module for root in (".", *roots))
    files = [*_items(_at(dynamic, "file")), _at(tool, "hatch", "version", "path")]
    files += [*(stem + ending for stem in stems for ending in endings), "version.txt", "VERSION"]
    pattern = rf"""\A\s*({_VERSION})\s*\Z|^(?:__version__|VERSION)\b[^=\n]*=\s*["']({_VERSION})["']"""
    found = (re.search(pattern, _text(folder, file), re.MULTILINE) for file in files)
    return next((each[1] or each[2] for each in found if each), None)


def _pyproject(folder: Path) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        return tomllib.loads(_text(folder, "pyproject.toml"))
    return {}


def _setup_cfg(folder: Path) -> configparser.ConfigParser:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(_text(folder, "setup.cfg"))
    except configparser.Error:
        return configparser.ConfigParser()
    return parser


def _setup_arguments(folder: Path) -> dict[str | None, Any]:
    """The keywords of `setup(...)` that are literals, or names of literals."""
    tree = parse_python(_text(folder, "setup.py")) or ast.Module([], [])
    assignments = (node for node in tree.body if isinstance(node, ast.Assign))
    named = {target.id: node.value for node in assignments for target in node.targets if isinstance(target, ast.Name)}
    found = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "id", getattr(node.func, "attr", "")) == "setup":
            for keyword in node.keywords:
                with suppress(ValueError, TypeError, RecursionError):
                    found[keyword.arg] = ast.literal_eval(named.get(getattr(keyword.value, "id", ""), keyword.value))
    return found


def _inside(folder: Path, relative: Any) -> bool:
    if not isinstance(relative, str) or "\0" in relative or len(relative) > 255 or Path(relative).is_absolute():
        return False
    return Path(os.path.realpath(folder / relative)).is_relative_to(os.path.realpath(folder))


def _text(folder: Path, relative: Any) -> str:
    with suppress(OSError):
        if _inside(folder, relative) and (file := folder / relative).is_file() and file.stat().st_size <= _LARGEST_FILE:
            return str(file.read_text("utf-8-sig", "replace"))
    return ""


def _at(table: Any, *keys: str) -> Any:
    return reduce(lambda value, key: value.get(key) if isinstance(value, dict) else None, keys, table)


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parent(package: Any) -> str | None:
    return Path(package).parent.as_posix() if isinstance(package, str) else None
