"""Plans for the Hopper back end. Nothing here loads the CUDA driver or NVRTC."""
