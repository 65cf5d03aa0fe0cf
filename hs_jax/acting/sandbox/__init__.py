"""Where model-written code and graders run."""
