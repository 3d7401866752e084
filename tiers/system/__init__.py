"""What the operating system offers: files, locks, mounts and memory."""
