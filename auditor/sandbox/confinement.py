"""Sandboxes a worker process with Landlock, seccomp and resource limits, before it loads any audited code."""

import ctypes
import errno
import importlib
import os
import resource
import socket
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from py_landlock import AccessFs, Landlock, LandlockError

from kaudit.auditor.sandbox import mounts, policy, renaming

try:
    import pyseccomp
except (RuntimeError, OSError):  # It raises on import where libseccomp is absent.
    pyseccomp = None

LARGEST_FILE = 4 << 30
_READ = AccessFs.READ_FILE | AccessFs.READ_DIR | AccessFs.EXECUTE
_WRITE = AccessFs(sum(AccessFs)) & ~(AccessFs.MAKE_CHAR | AccessFs.MAKE_BLOCK)
_ON_FILES = AccessFs.READ_FILE | AccessFs.WRITE_FILE | AccessFs.EXECUTE | AccessFs.TRUNCATE | AccessFs.IOCTL_DEV
_RENAME_ABI, _TRUNCATE_ABI, _SIGNAL_SCOPE_ABI = 2, 3, 6

_DENIED_CALLS = (
    # The network, and daemons behind Unix sockets.
    "connect "
    # Other processes' memory, descriptors and share of the machine.
    "ptrace process_vm_readv process_vm_writev process_madvise pidfd_getfd perf_event_open migrate_pages move_pages "
    "setpriority sched_setscheduler sched_setparam sched_setattr ioprio_set "
    # Work that goes on while the worker is frozen, or that starts when the judge reads.
    "io_uring_setup io_setup userfaultfd "
    # State that is shared with other processes, or that outlives the worker.
    "shmget shmat msgget semget mq_open add_key keyctl request_key unshare setns bpf"
)
# Build tools make these calls and stop on an error, so they succeed and do nothing.
_IGNORED_CALLS = "setsid setpgid chown fchown lchown fchownat setxattr lsetxattr fsetxattr"
# Landlock does not cover these. Only a build needs them.
_METADATA_CALLS = "chmod fchmod fchmodat fchmodat2 utime utimes utimensat futimesat"


def prepare() -> None:
    """Looks up what is the same for every worker. Call it before they fork."""
    _landlock_version()
    _system_paths()


def confine(
    readable: Iterable[Path],
    writable: Iterable[Path],
    memory_limit: int | None,
    *,
    building: bool,
    left_out: Collection[str] = (),
) -> dict[str, bool]:
    """Apply every layer that this machine has, and say which."""
    _limit_resources(memory_limit)
    abi = 0 if policy.FILES in left_out else _landlock_version()
    readable, writable = [*_system_paths(), *readable], [*policy.device_paths(), *writable]
    if abi and policy.PRIVATE_MOUNTS not in left_out:
        # The judge never reads a build's memory, so that worker may go on under another pid.
        writable += mounts.make_private([*readable, *writable], LARGEST_FILE, may_fork=building)
    _drop_capabilities()
    abi = abi if abi and _restrict_files(readable, writable) else 0
    if 0 < abi < _RENAME_ABI:
        _rename_by_copying()
    filtered = policy.SYSTEM_CALLS not in left_out and _filter_calls(building, guard_truncation=0 < abi < _TRUNCATE_ABI)
    return {policy.FILES: abi > 0, "signals": abi >= _SIGNAL_SCOPE_ABI, policy.SYSTEM_CALLS: filtered}


@cache
def _system_paths() -> list[Path]:
    """Those that exist, without any that another one covers."""
    present = (path for path in policy.system_paths() if os.access(path, os.F_OK))
    paths = {path if mounts.PROC in path.parents else path.resolve() for path in present}
    return [path for path in paths if paths.isdisjoint(path.parents)]


def _limit_resources(memory_limit: int | None) -> None:
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_FSIZE: LARGEST_FILE}
    if memory_limit is not None:
        limits[resource.RLIMIT_DATA] = memory_limit
    for kind, limit in limits.items():
        with suppress(ValueError):  # The limit in force is lower already.
            resource.setrlimit(kind, (limit, limit))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _drop_capabilities() -> None:
    """Root keeps only its way past file modes, since Python may be installed in another user's folder."""
    libc = ctypes.CDLL(None)
    no_new_privileges, version_3, dac_override = 38, 0x20080522, 1 << 1
    libc.prctl(no_new_privileges, 1, 0, 0, 0)
    header, sets = (ctypes.c_uint32 * 2)(version_3, 0), (ctypes.c_uint32 * 6)()
    libc.capget(header, sets)
    kept = sets[1] & dac_override
    libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept, 0, 0, 0, 0))


def _landlock_version() -> int:
    try:
        return int(Landlock().abi_version)
    except (LandlockError, OSError):
        return 0


def _restrict_files(readable: list[Path], writable: list[Path]) -> bool:
    try:
        rules = Landlock(strict=False)
        for paths, access in ((readable, _READ), (writable, _WRITE)):
            for path in paths:
                if os.access(path, os.F_OK):
                    rules.add_path_rule(path, access=access if path.is_dir() else access & _ON_FILES)
        rules.apply()
    except (LandlockError, OSError):
        return False
    return True


def _rename_by_copying() -> None:
    """In this process, and in each Python that it starts. Other tools expect the refusal between file systems."""
    module = importlib.import_module(f"{renaming.__name__}.sitecustomize")
    os.environ["PYTHONPATH"] = str(Path(str(module.__file__)).resolve().parent)


def _filter_calls(building: bool, *, guard_truncation: bool) -> bool:
    if pyseccomp is None:
        return False
    deny, ignore, argument = pyseccomp.ERRNO(errno.EPERM), pyseccomp.ERRNO(0), pyseccomp.Arg
    another_process = argument(0, pyseccomp.NE, 0)
    datagrams = argument(1, pyseccomp.MASKED_EQ, 0x6, socket.SOCK_DGRAM)  # Also SOCK_RAW; both need no connect.
    ignored = _IGNORED_CALLS if building else f"{_IGNORED_CALLS} {_METADATA_CALLS}"
    rules = [
        *((deny, name) for name in _DENIED_CALLS.split()),
        *((ignore, name) for name in ignored.split()),
        (deny, "socket", argument(0, pyseccomp.NE, socket.AF_UNIX)),
        (deny, "socket", datagrams),
        (deny, "socketpair", datagrams),
        (deny, "prlimit64", another_process),
        (ignore, "sched_setaffinity", another_process),
    ]
    if guard_truncation:  # These empty a file without opening it for writing, which is all that Landlock then sees.
        only_truncating = pyseccomp.MASKED_EQ, os.O_ACCMODE | os.O_TRUNC, os.O_TRUNC
        rules += [
            (deny, "truncate"),
            (deny, "open", argument(1, *only_truncating)),
            (deny, "openat", argument(2, *only_truncating)),
            (pyseccomp.ERRNO(errno.ENOSYS), "openat2"),
        ]
    try:
        calls = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
        for action, name, *arguments in rules:
            if pyseccomp.resolve_syscall(pyseccomp.system_arch(), name) >= 0:
                calls.add_rule(action, name, *arguments)
        calls.load()
    except OSError:
        return False
    return True
