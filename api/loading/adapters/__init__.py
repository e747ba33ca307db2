"""Reads PEFT's LoRA adapters, checks them against the served model, and lays them out for the actors.

sources.py ─▶ config and tensors ─▶ factors.py ─▶ factors by target ─▶ adapter.py ─▶ shared memory
                (config.py)          (modules.py)
"""
