"""Records, and control flow on whole pytrees, which every other layer builds on."""
