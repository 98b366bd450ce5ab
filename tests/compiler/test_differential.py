"""Every public function of JAX, plain and transformed: a kernel agrees with JAX, or is refused."""

import pytest

from tests.compiler.differential import check
from tests.compiler.public_functions import functions

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", functions())
@pytest.mark.sampled(32)
def test_public_function(name):
    if (found := check(name)) is None:
        pytest.skip("is no function of arrays")
    assert found[0] == []
