"""The pattern of a Jacobian, and its entries from a few passes of autodiff."""
