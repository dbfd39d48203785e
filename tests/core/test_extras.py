import sys

import pytest

from lightning_robust.estimators.files import load_model


@pytest.mark.parametrize(
    ("library", "start"), [("xgboost", b"{"), ("lightgbm", b"tree"), ("catboost", b"CBM1")]
)
def test_a_model_file_names_the_extra_that_reads_it(library, start, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    (path := tmp_path / "model").write_bytes(start)
    with pytest.raises(ValueError, match=rf'pip install "PATH_TO_THE_CLONE\[{library}\]"'):
        load_model(path, allow_code_execution=False)
