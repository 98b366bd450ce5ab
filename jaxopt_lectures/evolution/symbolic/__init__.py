"""Finds a formula for data."""
