"""What each command does. A job joins the acting side and the learning side."""
