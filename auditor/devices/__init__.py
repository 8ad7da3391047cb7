"""The CPU and NVIDIA GPUs, behind one interface."""
