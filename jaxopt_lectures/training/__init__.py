"""Methods for training code: optax in both directions, and the proximal gradient method."""
