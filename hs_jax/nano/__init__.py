"""The bundled model, in `model/`, and the code that builds it."""
