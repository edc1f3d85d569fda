"""The parts of the pytest plugin. `harness.plugin` holds its hooks and imports these as needed."""
