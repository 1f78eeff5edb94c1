"""The API for defining models and drafters, and the code that builds a loaded model from their plugins."""
