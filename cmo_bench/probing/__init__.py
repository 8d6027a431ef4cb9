"""Linear heads fitted to fixed features, with their cross-validation and calibration."""
