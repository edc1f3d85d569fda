"""Models that write tokens, greedily or by sampling."""
