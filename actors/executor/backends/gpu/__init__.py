"""The `triton` backend: torch matmuls, Triton kernels and CUDA graphs.

    runner.py ────────┬─▶ sampler.py
    generates         ├─▶ model.py ─▶ operations.py ─▶ linear.py, attention.py, ─▶ kernels/
    host_backend.py ──┘   graphs                       recurrence.py, adapters.py
    pools, or drafts

storage.py and packing.py put the weights on the device, and device_plan.py and plan_buffers.py each step.
"""
