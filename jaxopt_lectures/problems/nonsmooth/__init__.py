"""Kinks and penalties: what is known by a proximal operator."""
