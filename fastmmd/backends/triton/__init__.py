"""The Triton routes. Nothing here reads a value on the host, so nothing synchronises."""
