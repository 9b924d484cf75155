"""The errors that reach users. Their messages name the input and the cause."""


class DdpBucketsError(Exception):
    """Base of every error that this package raises on purpose."""


class UsageError(DdpBucketsError):
    """An argument is wrong, or asks for something that the run cannot give."""


class InputError(DdpBucketsError):
    """A file or folder cannot be read."""


class OverLimitError(InputError):
    """A file is past a stated limit. The message continues the sentence "<file> was not read: ..."."""
