"""Gives a worker a /proc and a /dev/shm of its own, where the machine allows a mount namespace.

Landlock binds a rule to a folder that exists. So it cannot grant a future child its /proc/self, which the CUDA driver
writes to, or a worker its own semaphores, without granting every other process's too.
"""

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

PROC, SHARED_MEMORY = Path("/proc"), Path("/dev/shm")

_NEW_MOUNTS, _NEW_USERS, _NEW_PIDS = 0x20000, 0x10000000, 0x20000000
_READ_ONLY, _NO_SUID_OR_DEVICES, _BIND, _RECURSIVE, _SLAVE = 1, 2 | 4, 0x1000, 0x4000, 0x80000
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE = 442, -100, 0x8000
_libc = ctypes.CDLL(None, use_errno=True)


def make_private(granted: Sequence[Path], shared_bytes: int, *, may_fork: bool) -> list[Path]:
    """Returns the folders that now show nothing of other processes, once Landlock is in force.

    With `may_fork`, it may be a child of this process that returns.
    """
    if not _enter_namespace(may_fork):
        return []
    private = []
    shared = f"{SHARED_MEMORY.resolve()}/"
    if not any(f"{os.path.realpath(path)}/".startswith(shared) for path in granted):
        with suppress(OSError):
            _mount("tmpfs", SHARED_MEMORY, "tmpfs", _NO_SUID_OR_DEVICES, f"size={shared_bytes}")
            private.append(SHARED_MEMORY)
    with suppress(OSError):
        _mount_proc({path.parts[2] for path in granted if PROC in path.parents})
        private.append(PROC)
    return private


def _enter_namespace(may_fork: bool) -> bool:
    try:
        # In a user namespace, root would lose its way into other users' folders.
        if os.geteuid() == 0:
            _unshare(0)
        elif _allows_user_namespace():
            _unshare_as_user()
            # Only the owner of a PID namespace may mount a /proc, and only a child can be in a new one.
            if may_fork and _libc.unshare(_NEW_PIDS) == 0 and (child := os.fork()):
                os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) & 0xFF)
        else:
            return False
    except OSError:
        return False
    return True


def _allows_user_namespace() -> bool:
    """Tried in a child: AppArmor lets a process enter one, and then refuses the rest, with no way back."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        _unshare_as_user()
        os._exit(0)
    finally:
        os._exit(1)


def _unshare_as_user() -> None:
    user, group = os.geteuid(), os.getegid()
    _unshare(_NEW_USERS)
    for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
        (PROC / "self" / name).write_text(text)


def _unshare(more: int) -> None:
    _checked(_libc.unshare(_NEW_MOUNTS | more))
    _mount("none", Path("/"), None, _RECURSIVE | _SLAVE)  # Or our mounts would reach the machine's.


def _mount_proc(readable: set[str]) -> None:
    """It shows the processes that the worker could trace, which under Landlock are its own."""
    before = os.open(PROC, os.O_PATH)
    try:
        _mount("proc", PROC, "proc", _NO_SUID_OR_DEVICES, "hidepid=ptraceable")
        # The grant will cover all of /proc, so each file of the machine's is made read-only, or is hidden.
        for entry in PROC.iterdir():
            if entry.name.isdigit() or entry.is_symlink():
                continue
            if entry.name in readable:
                _mount(f"/proc/self/fd/{before}/{entry.name}", entry, None, _BIND | _RECURSIVE)
                _make_read_only(entry)
            elif entry.is_dir():
                _mount("tmpfs", entry, "tmpfs", _READ_ONLY)
            else:
                _mount(os.devnull, entry, None, _BIND)
    finally:
        os.close(before)


def _mount(source: str, target: Path, kind: str | None, flags: int, options: str | None = None) -> None:
    texts = [None if each is None else os.fsencode(each) for each in (source, target, kind, options)]
    _checked(_libc.mount(*texts[:3], ctypes.c_ulong(flags), texts[3]))


def _make_read_only(target: Path) -> None:
    change = (ctypes.c_uint64 * 4)(_READ_ONLY)
    number, here, flags, size = map(ctypes.c_long, (_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, ctypes.sizeof(change)))
    _checked(_libc.syscall(number, here, os.fsencode(target), flags, change, size))


def _checked(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
