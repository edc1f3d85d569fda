"""What the workers and the judge must agree on about rotary embeddings.

An angle is a position times a frequency. If two engines round a frequency differently, their angles drift
apart along the text, and a long case is far noisier than a short one. If they round alike, it is not.
"""

WHOLE_DRIFT = 128
"""In a text of up to this many tokens, the measured noise has all of the drift."""
LEAST_DRIFT = 32
"""In longer texts it has less and less, down to what this many positions gather."""
ROUNDING = "rope rounding"
"""The setting in which vLLM says how its angles compare with those that Transformers makes on a CPU."""
ALIKE, OTHERWISE = "as in Transformers", "its own"


def drift_left_out(length: int) -> float:
    """How many times the measured drift a text of this length may have, where the engines round apart."""
    return max(1.0, length / max(LEAST_DRIFT, WHOLE_DRIFT**2 / max(1, length)))
