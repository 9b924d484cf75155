"""Results as text, Markdown, CSV and HTML."""
