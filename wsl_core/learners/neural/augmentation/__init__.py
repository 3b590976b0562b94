"""Batched augmentation on the device, with independent random parameters for each image.

Images are (B, C, H, W) uint8. Parameters are sampled on the host with NumPy, so CPU and GPU runs
get the same views, and selecting an operation never synchronizes with the device.
"""
