"""What every package needs of the machine: files, optional packages, signals and a progress line."""
