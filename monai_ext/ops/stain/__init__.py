"""Color operations on H&E images. An image has shape (3, H, W), and is uint8, or float32 in [0, 1].

The modules of the classical normalizers take NumPy arrays as well as tensors, and do not import torch.
"""
