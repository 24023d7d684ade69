"""The CUDA driver and NVRTC, through ctypes."""
