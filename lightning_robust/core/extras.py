"""The libraries that only an extra installs."""

import importlib
from typing import Any


def import_extra(module: str, extra: str | None = None) -> Any:
    """The module, or an ImportError that names its extra, by default the package's namesake."""
    extra = extra or module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'this needs {module}: pip install "PATH_TO_THE_CLONE[{extra}]"'
        ) from error
