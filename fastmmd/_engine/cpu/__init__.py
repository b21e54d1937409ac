"""The route through the C++ loops."""
