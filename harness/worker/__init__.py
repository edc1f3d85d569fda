"""What runs beside an engine, perhaps under another environment's interpreter.

These modules may import only the standard library, what the engine brings (NumPy, Pillow, torch), and
`harness.trace`, `harness.errors` and `harness.files`. They keep to Python 3.10.
"""
