"""What changes a user's model in place: `iq.accelerate`, `iq.restore` and `iq.quantize`."""
