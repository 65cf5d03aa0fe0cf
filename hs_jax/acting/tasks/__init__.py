"""Task suites and their graders."""
