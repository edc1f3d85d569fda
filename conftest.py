"""The plugin loads itself once the project is installed, as it does for users. This adds what tests it."""

pytest_plugins = ["pytester"]
