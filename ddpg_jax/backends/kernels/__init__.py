"""Fused GPU kernels for ReLU networks with two hidden layers. They know nothing of losses.

Only `device/` and `launch.py` import Triton, and they are loaded when a kernel is first lowered.
"""
