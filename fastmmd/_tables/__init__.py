"""Tables as the tests see them: each column read once, from the cells of all sets."""
