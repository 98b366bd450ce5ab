"""Linear, quadratic and semidefinite programs, and the interior-point method that solves them."""
