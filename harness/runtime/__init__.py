"""Devices, environments and processes: all that it takes to run an engine on this machine."""
