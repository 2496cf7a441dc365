"""Devices, torch.distributed, the allocator and CSV output."""
