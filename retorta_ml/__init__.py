"""The library: data, models, training. Its whole public surface is `retorta_ml.api`."""
