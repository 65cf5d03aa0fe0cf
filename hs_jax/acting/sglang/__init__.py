"""Sampling on SGLang servers, and serving any engine as one."""
