"""Errors, printing, files, locks, memory limits and importing the code of users."""
