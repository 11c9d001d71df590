"""From tables to arrays: labels, gaps, groups and padding."""
