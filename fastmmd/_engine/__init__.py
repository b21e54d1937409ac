"""Private. The statistics call `ops`, which reaches a device through `plans.run` alone."""
