"""What jobs share before they start: checks, the model, its engine and the pool."""
