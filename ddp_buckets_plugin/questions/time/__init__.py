"""Where the steps go, and who waits for whom."""
