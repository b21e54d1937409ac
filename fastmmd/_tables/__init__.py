"""Tables as the tests see them: each column typed once, from the cells of all sets."""
