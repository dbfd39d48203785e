"""MLflow glue. MLflow itself loads on first use."""
