"""The scores of Camelyon16 and Camelyon17."""
