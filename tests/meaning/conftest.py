import pytest


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("common.run.progress.plots.optional", lambda module, output: None)
