"""What the collectives carried, and how fast."""
