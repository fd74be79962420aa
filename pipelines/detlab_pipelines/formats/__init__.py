"""Readers for annotation formats, in the layouts that datasets declare or annotation tools export."""
