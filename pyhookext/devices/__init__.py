"""Choosing a device, moving things to it, and seeing where they are."""
