"""Backbones, necks, and the layers that detection heads share."""
