"""The linear algebra of an interior-point step, dense and sparse."""
