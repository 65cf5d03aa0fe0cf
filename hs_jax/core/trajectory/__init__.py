"""What an episode leaves behind: messages, model calls, a status and a grade."""
