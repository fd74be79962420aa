"""The exception for an invalid detector configuration."""


class SettingError(ValueError):
    """A name or setting is invalid. The message names it and gives the fix."""
