import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn import datasets

from lightning_robust import load_mnist
from lightning_robust.data.independence import Survey
from lightning_robust.data.rows import as_numbers

pytestmark = pytest.mark.filterwarnings("ignore:.*(equal to others|have near copies)")


def check(x):
    Survey("x").add(as_numbers(x)).check(allow_duplicates=False)


def distinct(x):
    return np.random.default_rng(0).permutation(np.unique(x, axis=0))


@pytest.mark.parametrize("width", [1, 2, 20, 400])
@pytest.mark.parametrize(("originals", "copies"), [(40, 25), (500, 2), (8, 200)])
def test_jittered_copies_are_refused(width, originals, copies):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(originals, width)).repeat(copies, 0)
    noise = 1e-4 if width > 1 else 1e-5
    with pytest.raises(
        ValueError, match=r"(near copies|equal to others).*groups=.*allow_duplicates=True"
    ):
        check(x + noise * rng.normal(size=x.shape))


def test_copies_are_found_beside_blank_pixels_and_among_other_rows():
    rng = np.random.default_rng(0)
    digits = datasets.load_digits().data / 16
    copies = digits[:40].repeat(25, 0)
    copies += 1e-4 * rng.normal(size=copies.shape)
    plain = rng.normal(size=(2000, 10))
    some = np.vstack([plain, plain[:100] + 1e-4 * rng.normal(size=(100, 10))])
    for x in (copies, some):
        with pytest.raises(ValueError, match="near copies"):
            check(x)


def codes_and_an_amount(rng, count):
    amount = rng.lognormal(0, 3, count)
    return np.column_stack([rng.integers(2, size=(count, 6)), amount])


def one_column_of_large_units(rng, count):
    return np.column_stack([1e6 * rng.integers(count // 10, size=count), rng.random((count, 99))])


ORDINARY = {
    "a line": lambda rng, count: rng.random((count, 1)),
    "a plane": lambda rng, count: rng.normal(size=(count, 2)),
    "a long tail": lambda rng, count: rng.standard_cauchy((count, 2)),
    "small integers": lambda rng, count: rng.integers(4, size=(count, 5)),
    "rare flags": lambda rng, count: rng.random((count, 100)) < 0.03,
    "rounded": lambda rng, count: rng.normal(size=(count, 2)).round(1),
    "tight classes": lambda rng, count: datasets.make_blobs(count, 8, centers=5, random_state=0)[0],
    "moons": lambda rng, count: datasets.make_moons(count, random_state=0)[0],
    "codes and a small rate": lambda rng, count: np.column_stack(
        [rng.integers(2, size=(count, 6)), 1e-4 * rng.random(count)]
    ),
    "codes and an amount": codes_and_an_amount,
    "one column of large units": one_column_of_large_units,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ORDINARY)
def test_independent_rows_are_accepted(kind):
    for seed, count in enumerate([30, 100, 1000, 3000]):
        check(distinct(ORDINARY[kind](np.random.default_rng(seed), count)))


@pytest.mark.parametrize("name", ["digits", "iris", "wine", "breast_cancer", "diabetes"])
def test_scikit_learns_data_is_accepted(name):
    check(getattr(datasets, f"load_{name}")().data)


@pytest.mark.slow
def test_real_images_and_tables_are_accepted(real_data):
    images = load_mnist(real_data / "mnist")[1].tensors[0]
    for x in (images, images.round()):
        check(x)
    for path in real_data.glob("tabular/*.libsvm"):
        check(distinct(datasets.load_svmlight_file(path)[0].toarray()))
    for path in real_data.glob("tables/*.csv"):
        check(pd.read_csv(path).drop_duplicates())
    for path in real_data.glob("robust-trees/*.npz"):
        check(distinct(max(np.load(path).values(), key=np.size)))


def test_numbers_do_not_depend_on_the_container_or_on_other_rows():
    pl = pytest.importorskip("polars")
    cells = {"age": [30, 41, 52], "town": ["b", None, "a"], "paid": [True, False, True]}
    frame = pd.DataFrame(cells)
    numbers = as_numbers(frame)
    assert numbers[:, [0, 2]].tolist() == [[30, 1], [41, 0], [52, 1]]
    assert numbers[0, 1] != numbers[2, 1]
    downcast = frame.astype({"age": "int8", "town": "category", "paid": "boolean"})
    for x in (downcast, pl.DataFrame(cells), frame.to_numpy()):
        torch.testing.assert_close(as_numbers(x), numbers, equal_nan=True, rtol=0, atol=0)
    assert torch.equal(as_numbers(frame[2:]), numbers[2:])


def test_very_wide_sparse_rows_keep_their_identity_in_a_few_numbers():
    words = np.random.default_rng(0).choice(10**5, 600, replace=False)
    x = sparse.csr_array((np.ones(600), (np.arange(600) // 3, words)), (200, 10**5))
    numbers = as_numbers(x)
    assert numbers.unique(dim=0).shape == (200, 1024)
    assert torch.equal(as_numbers(x[150:]), numbers[150:])
    check(x)
