"""Tables as text, HTML and data frames, from plain arrays."""
