"""Perturbations of a white-box harness: of its interface, of how calls fail, and of its environment."""
