"""Step rules: how far a smooth method goes along its direction."""
