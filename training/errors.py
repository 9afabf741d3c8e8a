"""What can go wrong in training and evaluation."""

from modulation.errors import ModserveError


class DataError(ModserveError):
    """The data set is missing, or too little of it can be used."""


class TrainingError(ModserveError):
    """Training cannot start as asked, or has failed."""


class DivergenceError(TrainingError):
    """The loss is no longer finite."""
