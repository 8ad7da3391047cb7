"""Inside a worker: compiles a candidate's GPU kernels and reads the PTX. The judge gets `ipc/compiled_code.py`."""
