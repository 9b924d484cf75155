"""Where all of a step goes, and what would be gained without each cause."""
