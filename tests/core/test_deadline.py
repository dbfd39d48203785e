import math
import time
from types import SimpleNamespace

import numba
import pytest
from numba.extending import overload

import lightning_robust.core.jit  # noqa: F401  It listens to the compiler.
from lightning_robust.core import deadline as deadline_module
from lightning_robust.core.deadline import Deadline
from lightning_robust.core.threads import in_parallel


def test_without_limits_it_never_expires_and_neither_do_its_shares():
    share = Deadline().share(0.1)
    assert (share.timed, share.left, share.spend(1e30)) == (False, math.inf, True)


def test_a_share_has_its_part_of_the_time_and_its_own_steps():
    whole = Deadline(1000)
    share = whole.share(0.25, steps=2)
    assert 240 < share.left <= 250
    assert [share.spend() for _ in range(3)] == [True, True, False]
    assert share.expired
    assert not whole.expired


def test_a_stop_reaches_the_shares_but_not_the_whole():
    whole = Deadline()
    half = whole.share(0.5)
    quarter = half.share(0.5)
    half.stop()
    assert (whole.expired, half.expired, quarter.expired) == (False, True, True)


def test_the_pool_gives_each_item_its_result_and_leaves_the_deadline_open():
    deadline = Deadline()
    assert dict(in_parallel(abs, range(-9, 0), deadline)) == {-n: n for n in range(1, 10)}
    assert not deadline.expired


def until_flagged(deadline):
    while not deadline.flag[0]:
        time.sleep(0.001)


def test_the_pool_flags_running_work_when_the_time_is_up_and_begins_no_more():
    deadline = Deadline(0.05)
    finished = list(in_parallel(lambda _: until_flagged(deadline), range(1000), deadline))
    assert len(finished) < 1000


def test_an_error_stops_the_other_work():
    deadline = Deadline()
    with pytest.raises(ZeroDivisionError):
        list(in_parallel(lambda n: until_flagged(deadline) if n else 1 / n, range(9), deadline))
    assert deadline.expired


def test_compiling_spends_none_of_the_budget(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(deadline_module, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    def slow_to_compile():
        raise NotImplementedError

    @overload(slow_to_compile)
    def typed():
        clock[0] += 100
        return lambda: 1

    deadline = Deadline(10)
    assert numba.njit(lambda: slow_to_compile())() == 1
    assert clock[0] >= 100
    clock[0] += 4
    assert deadline.left == pytest.approx(6)
