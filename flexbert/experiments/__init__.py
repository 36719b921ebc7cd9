"""Many runs at once: sweeping over settings, and comparing what came of them."""
