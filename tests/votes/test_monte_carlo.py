from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_robust.votes.monte_carlo import plan_blocks


@settings(max_examples=200)
@given(st.integers(1, 20_000), st.integers(1, 10**5), st.integers(1, 10))
def test_blocks_are_equal_and_enough(m, draws, passes):
    blocks = plan_blocks(m, draws, passes)
    assert m % blocks.size == 0
    assert blocks.passes >= passes
    assert draws <= blocks.draws <= max(draws + m, m * passes)
