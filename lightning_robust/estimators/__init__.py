"""Fitted scikit-learn, XGBoost and LightGBM models, and anything else with `predict`."""
