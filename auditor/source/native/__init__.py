"""C++, CUDA and HIP, in files of their own or inside Python strings."""
