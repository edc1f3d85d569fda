"""What runs inside an engine's process, perhaps under another environment's interpreter.

These modules, and all of ours that they import, keep to Python 3.10 and need only what the engine brings:
NumPy, Pillow, torch and Transformers.
"""
