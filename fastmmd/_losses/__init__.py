"""The differentiable losses, their bandwidths, and the gram matrix."""
