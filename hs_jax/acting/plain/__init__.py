"""A user's plain functions and classes, as rewards, tools and environments. They run on the host."""
