"""The only module of the tests that reaches into an engine. Each function takes an `LLM` or its `Engine`."""


def _engine(owner):
    return getattr(owner, "engine", owner)


def executor(owner):
    return _engine(owner).executor


def worker(owner):
    """Rank 0."""
    return executor(owner).worker


def runner(owner):
    return worker(owner).runner


def loaded(owner):
    return worker(owner).loaded


def model(owner):
    return loaded(owner).model


def graphs(owner):
    """The captured graphs, by key."""
    return runner(owner).graphs.graphs


def schedulers(owner):
    """One for each attention group."""
    return _engine(owner).schedulers


def requests(owner):
    """Each open request and its scheduler, by id."""
    return _engine(owner).requests


def proposer(owner):
    return _engine(owner).proposer


def in_flight(owner):
    """The step that was launched and is not yet committed, or None."""
    return _engine(owner).in_flight
