"""The Triton kernels and what they share. The modules beside this package plan their launches."""
