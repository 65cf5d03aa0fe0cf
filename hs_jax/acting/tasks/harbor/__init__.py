"""Tasks in the format of Harbor (0.25), each with an image of its own."""
