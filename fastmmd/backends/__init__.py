"""Private. Each backend offers the primitives of `interface.Backend`."""
