"""Tasks x harnesses x runs, and what the scores say."""
