"""Networks of the learned stain normalizers."""
