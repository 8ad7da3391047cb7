"""Our calls through cuda-bindings, against a small stand-in for the driver's library."""

import os
import subprocess
import sys

LIBRARY = r"""
#include <string.h>
typedef unsigned long long u64;
typedef struct { u64 words[8]; } Handle;
static u64 current;
static int ok() { return 0; }
static int version(int *number) { *number = 13000; return 0; }
static int device(int *found, int index) { *found = index; return 0; }
static int retain(u64 *context, int index) { *context = 100 + index; return 0; }
static int push(u64 context) { current = context; return 0; }
static int pop(u64 *context) { *context = current; current = 0; return 0; }
static int allocate(u64 *address, u64 size) { *address = current << 40; return current ? 0 : 201; }
static int export(Handle *handle, u64 address) { *handle = (Handle){{[7] = address}}; return 0; }
static int open(u64 *address, Handle handle, unsigned flags) { *address = handle.words[7]; return flags != 1; }
static int range(u64 *base, u64 *size, u64 address) { *base = address - 8; *size = 1ull << 33; return 0; }
static int limit(u64 *value, int which) { *value = which; return 0; }
static int unsupported() { return 801; }
static const struct { const char *name; void *call; } calls[] = {
    {"cuDriverGetVersion", version}, {"cuDeviceGet", device}, {"cuDevicePrimaryCtxRetain", retain},
    {"cuCtxPushCurrent", push}, {"cuCtxPopCurrent", pop}, {"cuMemAlloc", allocate}, {"cuIpcGetMemHandle", export},
    {"cuIpcOpenMemHandle", open}, {"cuMemGetAddressRange", range}, {"cuCtxGetLimit", limit},
    {"cuCtxResetPersistingL2Cache", unsupported}};
int cuGetProcAddress_v2(const char *name, void **call, int wanted, u64 flags, int *status) {
    *call = ok;
    for (int i = 0; i < sizeof calls / sizeof *calls; i++) if (!strcmp(name, calls[i].name)) *call = calls[i].call;
    return 0;
}
"""
PROGRAM = """
from kaudit.auditor.devices import cuda_driver as driver
from kaudit.auditor.ipc.failures import CannotCheck

with driver.on_device(1):
    address = driver.allocate(1 << 33)
    opened = driver.open_exported(driver.export(address))
    print(address >> 40, opened == address, (1 << 33) - driver.bytes_from(opened), driver.persisting_cache_bytes())
    driver.reset_persisting_cache()
    driver.close_exported(opened)
    driver.free(address)
try:
    driver.allocate(1)
except CannotCheck as refusal:
    print(refusal)
"""


def test_calls_reach_the_driver_in_the_chosen_cards_context_and_leave_it(tmp_path):
    command = ["gcc", "-w", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=LIBRARY, text=True, check=True)
    variables = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=variables, text=True)
    assert printed.splitlines() == [
        "101 True 8 6",
        "The CUDA driver refused cuMemAlloc: CUDA_ERROR_INVALID_CONTEXT (error 201).",
    ]
