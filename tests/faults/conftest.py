import pytest

from tests.faults.story import Story


@pytest.fixture
def story():
    return Story()
