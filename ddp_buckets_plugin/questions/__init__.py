"""The facts that answer each question about a run: sync, time, communication and memory."""
