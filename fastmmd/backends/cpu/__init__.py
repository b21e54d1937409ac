"""The CPU: its matrix products, and the optional C++ loops."""
