import pytest

from rejoinder.settings import helper_models


@pytest.fixture(scope="session")
def small_children(tmp_path_factory, small_world):
    """A sweep's trials get the same small helper models as this process, and so can share them."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(
        "from rejoinder.settings import helper_models\n"
        f"helper_models._READERS.update({helper_models._READERS!r})\n"
        f"helper_models._BACKWARD.update({helper_models._BACKWARD!r})\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield
