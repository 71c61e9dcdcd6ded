"""Many runs at once: a grid of settings, its table, and the scaling law that it shows."""
