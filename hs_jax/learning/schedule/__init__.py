"""Which task meets which harness at which step. Handles ids only."""
