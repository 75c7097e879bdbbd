"""`hx.capture`: activations and gradients, kept on their own devices."""
