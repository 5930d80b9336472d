"""Pretrained image encoders from timm, the Hugging Face Hub and local checkpoints."""
