"""What training and evaluation share: checks at start, the model, the workdir and the terminal."""
