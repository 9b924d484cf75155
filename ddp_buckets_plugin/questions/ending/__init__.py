"""How a job ended: its first fault, and who waited for whom."""
