"""The probes of "Human vs Machine 3D Vision"."""
