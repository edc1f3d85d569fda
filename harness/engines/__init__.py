"""The engines that a check can use, behind one protocol. `base` has it, and `registry` finds one by name."""
