"""Errors for invalid user data."""

from detlab_pipelines.credentials import strip_credentials


class DataError(ValueError):
    """Invalid user data. The message gives the file, the cause and the fix."""

    def __str__(self) -> str:
        return strip_credentials(super().__str__())


class FileError(DataError):
    """A `DataError` in one file or directory."""

    def __init__(self, file: object, cause: str) -> None:
        super().__init__(str(file), cause)
        self.file, self.cause = str(file), cause

    def __str__(self) -> str:
        return strip_credentials(f"{self.file}: {self.cause}")
