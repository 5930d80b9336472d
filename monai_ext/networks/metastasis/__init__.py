"""Networks that classify patches as tumor or normal."""
