import numpy as np
import torch

from lightning_robust.core.fingerprint import fingerprint

X = np.arange(6.0).reshape(2, 3)


def test_storage_does_not_matter():
    tensor = torch.tensor(X, requires_grad=True)
    assert fingerprint(X) == fingerprint(np.asfortranarray(X)) == fingerprint(tensor)
    assert fingerprint(tensor.bfloat16()) == fingerprint(tensor.float())
    assert fingerprint(np.array(["a", "b"], dtype=object)) == fingerprint(np.array(["a", "b"]))


def test_values_order_shape_type_and_grouping_matter():
    variants = [(X,), (np.nextafter(X, 9),), (X[::-1],), (X.reshape(3, 2),), (X.view(int),)]
    variants += [(X[0], X[1]), (X[1], X[0]), (X[:0],)]
    assert len({fingerprint(*arrays) for arrays in variants}) == len(variants)


def test_the_hash_is_stable_since_checkpoints_and_runs_store_it():
    assert fingerprint(X) == "d0670540ef36a8c3"
