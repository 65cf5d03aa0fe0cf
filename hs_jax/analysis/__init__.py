"""What stored scores say. It reads workdirs, runs no episode and never imports JAX."""
