"""Benchmarks of fastmmd against its rivals. Run `python -m bench`."""
