"""ViewDiag: the probe of "Consistent Yet Wrong"."""
