"""The Hopper back end: the CUDA C++ in kernel/, compiled by NVRTC and launched through the driver."""
