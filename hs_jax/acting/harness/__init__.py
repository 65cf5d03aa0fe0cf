"""White-box harnesses: five components around one agent loop."""
