"""Networks that detect and number teeth."""
