import pytest

from tests.runs import Run, uneven_documents


@pytest.fixture(scope="session")
def documents(tmp_path_factory):
    return uneven_documents(tmp_path_factory.mktemp("data") / "uneven")


@pytest.fixture
def new_run(tmp_path, documents):
    return lambda name="run", **settings: Run(tmp_path / name, documents, **settings)
