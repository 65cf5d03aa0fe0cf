"""What each command does. Only here do the acting side and the learning side meet."""
