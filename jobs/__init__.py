"""The built-in jobs: a recipe for each, written against `launcher.api` and `retorta_ml.api` as a user's job is."""
