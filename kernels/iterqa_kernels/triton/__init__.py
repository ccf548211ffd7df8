"""The Triton back end: what GPU users get without nvcc, and the span ops for all of them."""
