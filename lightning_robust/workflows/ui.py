"""MLflow's pages over the runs that this package has logged."""

import os
import subprocess
import sys


def ui(directory: str | None = None, port: int = 5000) -> int:
    """Browse the recorded runs in MLflow, until Ctrl-C.

    Args:
        directory: The folder of the runs. The default is MLFLOW_TRACKING_URI, or else mlruns.
        port: The port to serve on, for this machine only.
    """
    from lightning_robust.tracking.store import (
        NO_TELEMETRY,
        database_path,
        existing_store,
        tracking_uri,
    )

    uri = tracking_uri(directory)
    if uri.startswith(("http:", "https:")):
        print("MLFLOW_TRACKING_URI names a server, which has its own pages. Open it in a browser.")
        return 0
    if not 0 < port < 2**16:
        raise ValueError(f"port must be from 1 to 65535, not {port}.")
    if (database := database_path(uri)) and not database.is_file():
        raise FileNotFoundError(
            f"there are no runs in {database.parent}. Run 'lightning-robust demo' or an audit "
            "first, or pass --directory."
        )
    existing_store(directory)  # It brings an older store up to date.
    print(f"Open http://127.0.0.1:{port} once MLflow has started. Ctrl-C stops it.", flush=True)
    options = ["--backend-store-uri", uri, "--host", "127.0.0.1", "--port", str(port)]
    command = [sys.executable, "-m", "mlflow", "ui", *options, "--workers", "1"]
    server = subprocess.run(command, env=NO_TELEMETRY | dict(os.environ))
    return 2 if server.returncode else 0
