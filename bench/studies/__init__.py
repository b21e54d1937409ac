"""Experiments behind the docs. Each writes `report.md` and pictures into a folder."""
