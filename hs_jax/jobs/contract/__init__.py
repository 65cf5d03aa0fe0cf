"""A harness's training contract: six fields, from its definition and from probes that scripted policies run."""
