"""`python -m fastmmd`: one command a file."""
