"""Handlers for mass spectrum classification."""
