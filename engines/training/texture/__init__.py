"""Training the texture pipeline: ranking, PCA, the small network, and its baselines."""
