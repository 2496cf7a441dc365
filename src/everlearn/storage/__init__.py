"""The model directory: one JSON manifest, and one safetensors file for each version.

Only `serialization` imports torch.
"""
