"""Choosing layers, attaching to them and routing what they see. PyTorch's quirks live here."""
