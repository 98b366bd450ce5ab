"""Ways in from other libraries, each of which is an extra."""
