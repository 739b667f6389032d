import pytest

from rejoinder.agents import kernels


@pytest.fixture(params=["kernels", "plain"])
def kernels_on_and_off(request, monkeypatch):
    monkeypatch.setattr(kernels, "enabled", set(kernels.NAMES) if request.param == "kernels" else set())
