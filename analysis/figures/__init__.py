"""Figures. A `Chart` holds numbers and labels, and `render` and `panels` draw it."""
