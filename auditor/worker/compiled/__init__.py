"""Compiles a candidate's GPU kernels and reads the PTX. All but `records` runs inside a sandboxed worker."""
