"""Private. The statistics call `ops`, which reaches a device through `dispatch.run` alone."""
