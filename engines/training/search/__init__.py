"""Searching for settings, and comparing models, over any number of machines."""
