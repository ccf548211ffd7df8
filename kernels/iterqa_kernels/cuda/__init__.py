"""The CUDA C++ back end: scratch and cuBLAS calls round the kernels of csrc/cuda."""
