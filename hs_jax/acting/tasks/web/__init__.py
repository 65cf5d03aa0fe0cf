"""Tasks on a web page."""
