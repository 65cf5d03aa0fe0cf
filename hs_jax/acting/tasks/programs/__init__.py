"""Programs that run only inside a sandbox. The host reads them as text, and they import nothing of hs_jax."""
