"""Starts, asks and stops the daemon, and installs it as a service."""
