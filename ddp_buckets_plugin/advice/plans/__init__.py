"""Plans as users get them: the figures of ``whatif/`` with their sentences and the lines to paste."""
