"""One public idea a file, each reading like its formula."""
